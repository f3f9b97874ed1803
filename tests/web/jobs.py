"""Jobs whose names, ids and errors are awkward in a page or an address."""

import uuid

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import Intent, IntentJob, Job

SCRIPT = "<script>document.title = 'run'</script>"


class Base(DeclarativeBase):
    pass


class Upload(Intent, Base):
    __tablename__ = "uploads"
    __tenant__ = "folder"
    path: Mapped[str] = mapped_column(String(100), primary_key=True)
    folder: Mapped[str | None] = mapped_column(String(100))


class Receipt(Intent, Base):
    __tablename__ = "receipts"
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True)


class Flaky(Job):
    def perform(self, run):
        if run.attempt == 1:
            raise ValueError(SCRIPT)


class Steady(Job):
    def perform(self, run):
        pass


class Uploads(IntentJob[Upload]):
    def perform(self, upload, run):
        pass


class Receipts(IntentJob[Receipt]):
    def perform(self, receipt, run):
        pass
