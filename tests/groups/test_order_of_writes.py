"""Where one write depends on another, an attempt's changes are written in an order that works, as a flush's are."""

import pytest
from sqlalchemy import ForeignKey, ForeignKeyConstraint, Index, MetaData, String, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from deadpool import Intent, IntentJob
from tests.business.shop import add_rows
from tests.support.app import rows, states
from tests.support.waiting import START


class Site(DeclarativeBase):
    type_annotation_map = {str: String(40)}


class Owner(Site):
    __tablename__ = "owners"
    id: Mapped[int] = mapped_column(primary_key=True)


class Folder(Site):
    __tablename__ = "folders"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner_id: Mapped[int] = mapped_column(ForeignKey("owners.id"))


class Page(Intent, Site):
    __tablename__ = "pages"
    id: Mapped[int] = mapped_column(primary_key=True)
    folder_id: Mapped[int | None] = mapped_column(ForeignKey("folders.id"))
    number: Mapped[int | None] = mapped_column(unique=True)
    slug: Mapped[str | None]
    note: Mapped[str | None]
    links = relationship("Link", primaryjoin="Page.slug == foreign(Link.slug)", passive_updates=False)


class Link(Site):
    __tablename__ = "links"
    id: Mapped[int] = mapped_column(primary_key=True)
    slug: Mapped[str]


class Reference(Site):
    __tablename__ = "page_references"
    id: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(ForeignKey("pages.number"))


class Card(Intent, Site):
    __tablename__ = "cards"
    id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[int] = mapped_column(default=1)
    is_default: Mapped[bool] = mapped_column(default=False)
    note: Mapped[str | None]
    __table_args__ = (
        Index(
            "ix_cards_default",
            "account",
            unique=True,
            sqlite_where=text("is_default"),
            postgresql_where=text("is_default"),
        ),
    )


class EachPage(IntentJob[Page]):
    def __init__(self, work):
        self.work = work

    def perform(self, page, run):
        self.work(page, run.session)


@pytest.fixture
def site(engine):
    Site.metadata.create_all(engine)
    return engine


def test_a_row_can_hand_a_unique_value_to_a_row_that_it_adds(make_pool, site):
    def hand_over(page, session):
        session.add(Page(number=page.number, job_due_at=START))
        page.number = None

    add_rows(site, Page, {"number": 7})
    make_pool(EachPage(hand_over)).drain()
    assert [(each.number, each.job_state) for each in rows(site, Page)] == [(None, "done"), (7, "pending")]


def test_an_edit_can_refer_to_added_rows_and_added_rows_to_the_edit(make_pool, site, together):
    def work(page, session):
        page.number, page.folder_id = 7, 1
        session.add_all([Reference(number=7), Folder(id=1, owner_id=1), Owner(id=1)])
        together.ended.append(page.id)
        together.all_ended.set()

    add_rows(site, Page, {})
    make_pool(EachPage(work)).drain()
    assert (states(site, Page), [each.number for each in rows(site, Reference)]) == ({"done": 1}, [7])
    assert together.wrote_in_groups


def test_a_changed_key_is_passed_on_to_the_rows_that_refer_to_it(make_pool, site):
    add_rows(site, Page, {"slug": "old"})
    add_rows(site, Link, {"slug": "old"})
    make_pool(EachPage(lambda page, session: setattr(page, "slug", "new"))).drain()
    assert [each.slug for each in rows(site, Link)] == ["new"]


def test_a_batch_can_pass_unique_values_down_its_rows(make_pool, site):
    class Shift(IntentJob[Page]):
        def perform_batch(self, batch, run):
            for page in batch:
                page.number -= 1
                page.note = "odd" if page.id % 2 else None

    add_rows(site, Page, *({"number": number} for number in range(1, 5)))
    make_pool(Shift()).drain()
    assert [(each.number, each.job_state) for each in rows(site, Page)] == [(number, "done") for number in range(4)]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"], indirect=True)
def test_a_batch_can_pass_on_its_place_in_a_partial_index(make_pool, site):
    class Move(IntentJob[Card]):
        def perform_batch(self, batch, run):
            first, second, third = batch
            second.is_default, second.note, third.is_default = False, "expired", True
            first.is_default = True

    add_rows(site, Card, {"account": 2, "is_default": False}, *({"account": 1, "is_default": x} for x in (True, False)))
    make_pool(Move()).drain()
    assert [(each.is_default, each.job_state) for each in rows(site, Card)][1:] == [(False, "done"), (True, "done")]


def test_a_foreign_key_that_only_the_database_knows_is_met_as_in_a_flush(make_pool, engine):
    class Thin(DeclarativeBase):
        pass

    class Owner(Thin):
        __tablename__ = "owners"
        id: Mapped[int] = mapped_column(primary_key=True)

    class Pet(Intent, Thin):
        __tablename__ = "pets"
        id: Mapped[int] = mapped_column(primary_key=True)
        owner_id: Mapped[int | None]

    class Adopt(IntentJob[Pet]):
        def perform(self, pet, run):
            run.session.add(Owner(id=7))
            pet.owner_id = 7

    Owner.__table__.to_metadata(stored := MetaData())
    Pet.__table__.to_metadata(stored).append_constraint(ForeignKeyConstraint(["owner_id"], ["owners.id"]))
    stored.create_all(engine)
    add_rows(engine, Pet, {})
    make_pool(Adopt()).drain()
    assert states(engine, Pet) == {"done": 1}


def test_a_parent_table_may_refer_to_a_model_that_the_worker_has_not_imported(make_pool, site):
    class Partial(DeclarativeBase):
        pass

    Folder.__table__.to_metadata(Partial.metadata)

    class SamePage(Intent, Partial):
        __tablename__ = "pages"
        id: Mapped[int] = mapped_column(primary_key=True)
        folder_id: Mapped[int | None] = mapped_column(ForeignKey("folders.id"))
        note: Mapped[str | None]

    class Note(IntentJob[SamePage]):
        def perform(self, page, run):
            page.note = "seen"
            run.session.add(Link(slug="added"))

    add_rows(site, Page, {})
    make_pool(Note()).drain()
    assert (states(site, Page), len(rows(site, Link))) == ({"done": 1}, 1)
