"""The two tables, and how user data is kept in them. Both are a stored format."""

from __future__ import annotations

import zlib

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    func,
    inspect,
    select,
    text,
)
from sqlalchemy.schema import CreateIndex, CreateTable

from aion_actors.stores.keyring import MARK, Keyring, key_id_of, missing_key


class Tables:
    """Times are microseconds since 1970."""

    def __init__(self, prefix: str, schema: str | None) -> None:
        self.metadata = MetaData(schema=schema)
        self.steps = Table(
            f"{prefix}_steps",
            self.metadata,
            Column("key", Text, primary_key=True),
            Column("workflow_id", Text, nullable=False),
            Column("result", LargeBinary),
            # The rest is for sweeping, which explains it.
            Column("store", LargeBinary),
            Column("run", LargeBinary),
            Column("due", BigInteger, nullable=False),
            Index(f"{prefix}_steps_due", "store", "due"),
        )
        is_waiting = text("refusal IS NULL")
        self.outbox = Table(
            f"{prefix}_outbox",
            self.metadata,
            Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
            # Names the receipt, since a database that is restored or made anew repeats its ids.
            Column("token", LargeBinary, nullable=False),
            Column("resends", Integer, nullable=False),
            Column("workflow_id", Text, nullable=False),
            Column("what", Text, nullable=False),
            Column("created", BigInteger, nullable=False),
            Column("message", LargeBinary, nullable=False),
            Column("refusal", LargeBinary),
            # The store that has begun to deliver it. No other has the receipt, so no other may.
            Column("store", LargeBinary),
            Index(
                f"{prefix}_outbox_waiting",
                "id",
                postgresql_where=is_waiting,
                sqlite_where=is_waiting,
            ),
            sqlite_autoincrement=True,
        )

    def create(self, connection: Connection) -> None:
        """Make those that are missing. If none is, this needs no privilege and takes no lock."""
        for table in (self.steps, self.outbox):
            if inspect(connection).has_table(table.name, connection.schema_for_object(table)):
                continue
            if connection.dialect.name == "postgresql":
                # IF NOT EXISTS does not see a table that another transaction is making.
                lock = zlib.crc32(self.steps.name.encode())
                connection.execute(select(func.pg_advisory_xact_lock(lock)))
            connection.execute(CreateTable(table, if_not_exists=True))
            for index in table.indexes:
                connection.execute(CreateIndex(index, if_not_exists=True))


def seal(keyring: Keyring | None, data: bytes, place: bytes) -> bytes:
    return data if keyring is None else keyring.seal(data, place)


def unseal(keyring: Keyring | None, data: bytes, place: bytes) -> bytes:
    """A plain record is taken as it is: it may have been written before there were keys."""
    if not data.startswith(MARK):
        return data
    if keyring is None:
        raise missing_key("a row in the database", [key_id_of(data)], None)
    return keyring.open(data, place)
