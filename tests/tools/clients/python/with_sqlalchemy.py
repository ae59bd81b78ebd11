"""Runs the code in the first argument, which defines handle_next, with SQLAlchemy's ORM until the inbox is empty."""

import os
import sys

from sqlalchemy import create_engine, make_url
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "stock"
    sku: Mapped[str] = mapped_column(primary_key=True)
    units: Mapped[int]


def reserve(session, order):
    session.get(Stock, order["sku"], with_for_update=True).units -= order["units"]
    if order["units"] < 0:
        session.flush()
        raise ValueError("negative units")
    return order


Session = sessionmaker(create_engine(make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")))
block = {}
exec(sys.argv[1], block)
while block["handle_next"](Session, reserve):
    pass
