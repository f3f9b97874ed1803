"""Everything in which the databases and their drivers differ."""

from deadpool.store.dialects.base import Dialect
from deadpool.store.dialects.mysql import Mysql
from deadpool.store.dialects.postgresql import Postgresql
from deadpool.store.dialects.sqlite import Sqlite

__all__ = ["DIALECTS", "Dialect"]

DIALECTS: dict[str, Dialect] = {"postgresql": Postgresql(), "mysql": Mysql(), "mariadb": Mysql(), "sqlite": Sqlite()}
