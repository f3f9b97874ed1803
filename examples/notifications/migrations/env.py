from alembic import context
from models import DATABASE_URL, Base
from sqlalchemy import create_engine

from deadpool.alembic import include_name

with create_engine(DATABASE_URL).connect() as connection:
    # include_name keeps autogenerate from dropping the deadpool_* tables, which are not in our metadata.
    context.configure(connection, target_metadata=Base.metadata, include_name=include_name)
    with context.begin_transaction():
        context.run_migrations()
