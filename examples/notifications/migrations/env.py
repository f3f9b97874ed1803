from alembic import context
from models import DATABASE_URL, Base
from sqlalchemy import create_engine

from deadpool.alembic import include_name, render_item

with create_engine(DATABASE_URL).connect() as connection:
    # With these two, autogenerate leaves the deadpool_* tables alone, and writes revisions for any database.
    context.configure(connection, target_metadata=Base.metadata, include_name=include_name, render_item=render_item)
    with context.begin_transaction():
        context.run_migrations()
