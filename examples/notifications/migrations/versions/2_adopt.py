"""Make intent tables of them. Old notifications were sent already; old digests are to go on."""

from alembic import op

from deadpool.alembic import adopt

revision = "2"
down_revision = "1"


def upgrade() -> None:
    adopt(op, "notifications", existing="done", tenant="account_id")
    adopt(op, "digests", existing="pending")
