"""Three accounts: one in a burst far over its quota, one with a single message, and one suspended."""

from models import DATABASE_URL, Account, Digest, Notification
from sqlalchemy import create_engine, insert
from sqlalchemy.orm import Session

with Session(create_engine(DATABASE_URL)) as session, session.begin():
    session.add_all(Account(id=id, per_minute=100, suspended=id == 3) for id in (1, 2, 3))
    session.flush()
    for account, count in ((1, 5000), (2, 1), (3, 50)):
        rows = [{"account_id": account, "address": f"{n}@{account}.example.com", "text": "Hello"} for n in range(count)]
        session.execute(insert(Notification), rows)
    for zone in ("America/New_York", "Asia/Kolkata", "Pacific/Auckland"):
        session.add(Digest(account_id=2, address="reader@2.example.com", zone=zone))
