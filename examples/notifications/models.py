"""The service's tables."""

import os
from datetime import datetime

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from deadpool import Intent

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///notifications.db")


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    per_minute: Mapped[int]
    suspended: Mapped[bool] = mapped_column(default=False)


class Notification(Intent, Base):
    """Had rows before it became an intent table: see the second migration."""

    __tablename__ = "notifications"
    __tenant__ = "account_id"
    id: Mapped[int] = mapped_column(primary_key=True)
    account_id: Mapped[int] = mapped_column(ForeignKey("accounts.id"))
    address: Mapped[str] = mapped_column(String(254))
    text: Mapped[str] = mapped_column(String(1000))
    sent_at: Mapped[datetime | None]


class Digest(Intent, Base):
    """One customer's standing order for a morning summary."""

    __tablename__ = "digests"
    id: Mapped[int] = mapped_column(primary_key=True)
    account_id: Mapped[int] = mapped_column(ForeignKey("accounts.id"))
    address: Mapped[str] = mapped_column(String(254))
    zone: Mapped[str] = mapped_column(String(64))
