"""On SQLite, `adopt` must add its columns without disturbing anything else that the application has."""

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import create_engine, event
from sqlalchemy.exc import OperationalError

from deadpool.alembic import adopt

SHOP = """
CREATE TABLE subscriptions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    email TEXT COLLATE NOCASE UNIQUE CHECK (email LIKE '%@%'),
    referred_by INTEGER REFERENCES subscriptions (id) ON DELETE SET NULL,
    "odd ""name"": ?" BLOB,
    domain TEXT GENERATED ALWAYS AS (substr(email, instr(email, '@') + 1)) STORED
);
CREATE INDEX by_email ON subscriptions (lower(email));
CREATE TABLE invoices (id INTEGER PRIMARY KEY, subscription INTEGER REFERENCES Subscriptions {on_delete});
CREATE VIEW emails AS SELECT email FROM subscriptions;
CREATE TABLE audit (what TEXT);
INSERT INTO subscriptions VALUES (1, 'a@example.com', NULL, x'00ff'), (2, 'b@example.com', 1, '007');
INSERT INTO subscriptions (email) VALUES ('gone@example.com');
DELETE FROM subscriptions WHERE id = 3;
INSERT INTO invoices VALUES (1, 1), (2, 2);
CREATE TRIGGER on_insert AFTER INSERT ON subscriptions BEGIN INSERT INTO audit VALUES ('insert: ?'); END;
create trigger if not exists on_update AFTER UPDATE ON SUBSCRIPTIONS BEGIN INSERT INTO audit VALUES ('update'); END;
CREATE TRIGGER on_delete BEFORE DELETE ON subscriptions BEGIN SELECT raise(ABORT, 'keep it'); END;
"""


@pytest.fixture
def connect(tmp_path):
    """Opens a connection to a database that has run this script."""

    def connect(script, *, foreign_keys=True):
        event.listen(engine, "connect", lambda driver, _: driver.execute(f"PRAGMA foreign_keys = {foreign_keys}"))
        connection = engine.connect()
        connection.connection.executescript(script)
        return connection

    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    yield connect
    engine.dispose()


def read(connection, sql):
    return [tuple(row) for row in connection.exec_driver_sql(sql)]


def adopted(connection, table="subscriptions", **arguments):
    adopt(Operations(MigrationContext.configure(connection)), table, existing="done", **arguments)


def what_is_there(connection):
    """The application's rows, its schema apart from the adopted table's own SQL, and its setting."""
    own = "name != 'subscriptions' AND name NOT LIKE 'ix_subscriptions_job_%'"
    return (
        [row[:5] for row in read(connection, "SELECT * FROM subscriptions")],
        [read(connection, f"SELECT * FROM {each}") for each in ("invoices", "audit", "emails", "sqlite_sequence")],
        read(connection, f"SELECT name, sql FROM sqlite_master WHERE {own} ORDER BY name"),
        read(connection, "PRAGMA foreign_keys"),
    )


def table_sql(connection):
    return read(connection, "SELECT sql FROM sqlite_master WHERE name = 'subscriptions'")[0][0]


@pytest.mark.parametrize("foreign_keys", [True, False])
@pytest.mark.parametrize("on_delete", ["ON DELETE CASCADE", "ON DELETE SET NULL", "ON DELETE RESTRICT", ""])
def test_other_tables_rows_and_the_tables_own_rules_stay_as_they_are(connect, on_delete, foreign_keys):
    with connect(SHOP.format(on_delete=on_delete), foreign_keys=foreign_keys) as connection:
        before, sql = what_is_there(connection), table_sql(connection)
        adopted(connection)
        assert what_is_there(connection) == before
        assert table_sql(connection).startswith(sql.removesuffix(")").rstrip())
        connection.exec_driver_sql("INSERT INTO subscriptions (email) VALUES ('c@example.com')")
        states = read(connection, "SELECT id, job_state FROM subscriptions WHERE job_due_at > '2020' ORDER BY id")
        assert states == [(1, "done"), (2, "done"), (4, "pending")]


def test_a_mistake_leaves_everything_as_it_was(connect):
    with connect(SHOP.format(on_delete="ON DELETE CASCADE")) as connection:
        before = what_is_there(connection), table_sql(connection)
        with pytest.raises(OperationalError, match="no such column: acount"):
            adopted(connection, tenant="acount")
        assert (what_is_there(connection), table_sql(connection)) == before
        adopted(connection, tenant="referred_by")
        assert what_is_there(connection) == before[0]


def test_in_a_transaction_it_is_refused_while_foreign_keys_would_act_on_rows(connect):
    with connect(SHOP.format(on_delete="ON DELETE CASCADE")) as connection:
        connection.exec_driver_sql("BEGIN")
        before = what_is_there(connection), table_sql(connection)
        with pytest.raises(RuntimeError, match=r"rows of invoices, subscriptions refer to .* PRAGMA foreign_keys"):
            adopted(connection)
        assert (what_is_there(connection), table_sql(connection)) == before

        connection.exec_driver_sql("UPDATE invoices SET subscription = NULL")
        connection.exec_driver_sql("UPDATE subscriptions SET referred_by = NULL")
        adopted(connection)
        assert read(connection, "SELECT job_state FROM subscriptions") == [("done",)] * 2
        connection.rollback()
        assert (what_is_there(connection), table_sql(connection)) == before


@pytest.mark.parametrize(("options", "key"), [("", "rowid, id"), ("WITHOUT ROWID", "id")])
def test_a_table_in_an_attached_database_keeps_its_rowids_and_its_trigger(connect, options, key):
    script = f"""
    ATTACH ':memory:' AS mail;
    CREATE TABLE mail.letters (id TEXT PRIMARY KEY) {options};
    INSERT INTO mail.letters VALUES ('a'), ('b');
    DELETE FROM mail.letters WHERE id = 'a';
    CREATE TRIGGER mail.kept BEFORE DELETE ON letters BEGIN SELECT raise(IGNORE); END;
    """
    with connect(script) as connection:
        before = read(connection, f"SELECT {key}, 'done' FROM mail.letters")
        adopted(connection, "letters", schema="mail")
        connection.exec_driver_sql("DELETE FROM mail.letters")
        assert read(connection, f"SELECT {key}, job_state FROM mail.letters") == before


def test_a_temporary_trigger_neither_fires_nor_is_lost(connect):
    script = """
    CREATE TABLE letters (id INTEGER PRIMARY KEY);
    CREATE TABLE audit (letter INTEGER);
    INSERT INTO letters VALUES (1), (2);
    CREATE TEMP TRIGGER noted AFTER DELETE ON letters BEGIN INSERT INTO audit VALUES (old.id); END;
    """
    with connect(script) as connection:
        adopted(connection, "letters")
        connection.exec_driver_sql("DELETE FROM letters WHERE id = 2")
        assert read(connection, "SELECT letter FROM audit") == [(2,)]
        assert read(connection, "SELECT name FROM temp.sqlite_master") == [("noted",)]


def test_a_migration_that_only_prints_its_sql_is_refused():
    context = MigrationContext.configure(dialect_name="sqlite", opts={"as_sql": True})
    with pytest.raises(ValueError, match="without --sql"):
        adopt(Operations(context), "letters", existing="done")
