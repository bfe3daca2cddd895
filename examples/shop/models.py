"""The shop's own database: its orders, and a ledger of its sales."""

from pathlib import Path

from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.schema import CreateTable

from aion_actors.sql import Database

sql = create_engine(f"sqlite:///{Path(__file__).with_name('shop.db')}")
db = Database(sql)


class Base(DeclarativeBase):
    pass


class OrderRow(Base):
    """It has no address. Only the workflow needs that, and keeps it encrypted."""

    __tablename__ = "orders"

    id: Mapped[str] = mapped_column(primary_key=True)
    item: Mapped[str]
    price: Mapped[int]
    approved: Mapped[bool] = mapped_column(default=False)


class Sale(Base):
    __tablename__ = "sales"

    number: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    price: Mapped[int]


def create_tables() -> None:
    """Unlike ``create_all``, this is safe in several workers at once."""
    with sql.begin() as connection:
        for table in Base.metadata.sorted_tables:
            connection.execute(CreateTable(table, if_not_exists=True))
