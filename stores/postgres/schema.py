"""Finding a store's schema, creating it, and converting it from an earlier format."""

from __future__ import annotations

import contextlib

from psycopg import sql

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores.contract import FORMAT_VERSION
from aion_actors.stores.postgres import routines
from aion_actors.stores.postgres.address import DEFAULT_SHARDS, Address
from aion_actors.stores.postgres.connection import Connection, Lost, Rejected

_OCCUPIED = "AI000"

_ROUTINES = routines.revised(routines.SOURCE)
# They are created together, so one stands for all.
_HAS_ROUTINES = routines.revised(b"SELECT to_regprocedure('fence_space()') IS NOT NULL")

_SURVEY = b"""
SELECT count(*) FILTER (WHERE name = 'aion_format'), count(*)
FROM pg_namespace AS n, LATERAL (
    SELECT relname FROM pg_class WHERE relnamespace = n.oid
    UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = n.oid
) AS contents (name)
WHERE nspname = $1
"""

# A schema that exists and is empty is used, so that a role needs no right to create one.
_CLAIM = """
SELECT pg_advisory_xact_lock({lock}), set_config('aion.schema', {name}, true);
DO $$
DECLARE
    space oid := (SELECT oid FROM pg_namespace WHERE nspname = current_setting('aion.schema'));
BEGIN
    IF space IS NULL THEN
        EXECUTE format('CREATE SCHEMA %I', current_setting('aion.schema'));
    ELSIF EXISTS (SELECT FROM pg_class WHERE relnamespace = space) THEN
        RAISE SQLSTATE {occupied};
    END IF;
END $$;
"""

_FILL = """
INSERT INTO aion_format VALUES ({version}, {shards});
INSERT INTO shards (shard) SELECT generate_series(0, {shards} - 1);
"""


def prepare(connection: Connection, address: Address, create: bool) -> tuple[int, int]:
    """See that the address has a store that we can read. Return its format and number of shards."""
    try:
        if not _exists(connection, address):
            if not create:
                raise StoreError(f"there is no store at {address.shown}")
            _create(connection, address)
        found = _format(connection, address)
        if not _has_routines(connection):
            _add_routines(connection, address)
        return found
    except (Lost, Rejected) as error:
        raise StoreError(f"cannot open the store at {address.shown}: {error}") from None


def convert(address: Address, *, refuse: bool) -> None:
    """Bring the store to this release's format in one transaction, unless another process has.

    With `refuse`, for a store that has live nodes, raise instead. They can only be older ones,
    since a node of this release converts before it joins.
    """
    with contextlib.closing(Connection(address)) as connection:
        try:
            if refuse and _format(connection, address)[0] < FORMAT_VERSION:
                raise StoreError(
                    f"nodes of an earlier release are running the store at {address.shown}, and a "
                    "client of this release can only read it meanwhile; upgrade the nodes first"
                )
            connection.script(routines.read("from_format_1"))
        except (Lost, Rejected) as error:
            raise StoreError(
                f"cannot convert the store at {address.shown} to format {FORMAT_VERSION}, which "
                f"takes the role that owns its tables: {error}"
            ) from None


def _exists(connection: Connection, address: Address) -> bool:
    found = connection.run(_SURVEY, [address.schema.encode()])
    marked, occupied = (any(found.get_value(0, column)) for column in (0, 1))
    if occupied and not marked:
        raise StoreError(
            f"the schema {address.schema!r} at {address.shown} holds something other than a store; "
            "name a new or empty one with aion_schema"
        )
    return marked


def _create(connection: Connection, address: Address) -> None:
    """All in one message, so that a creator who freezes holds up nobody."""
    lock = int.from_bytes(address.digest) >> 1
    claim = sql.SQL(_CLAIM).format(lock=lock, name=address.schema, occupied=_OCCUPIED)
    fill = _FILL.format(version=FORMAT_VERSION, shards=address.shard_count or DEFAULT_SHARDS)
    parts = [claim.as_bytes(), routines.read("tables"), _ROUTINES, fill.encode()]
    try:
        connection.script(b"".join(parts))
    except Rejected as error:
        if error.state != _OCCUPIED or not _exists(connection, address):
            raise


def _has_routines(connection: Connection) -> bool:
    return any(connection.run(_HAS_ROUTINES, ()).get_value(0, 0))


def _add_routines(connection: Connection, address: Address) -> None:
    """Of several who try together, the catalogue's unique index lets one through."""
    try:
        # The tables may be of an earlier format, and lack a column that a routine writes.
        connection.script(b"SET LOCAL check_function_bodies = off;" + _ROUTINES)
    except Rejected as error:
        if not _has_routines(connection):
            raise StoreError(
                f"cannot add this release's routines to the store at {address.shown}: {error}; "
                "open it once as a role that has CREATE on its schema"
            ) from None


def _format(connection: Connection, address: Address) -> tuple[int, int]:
    table = sql.Identifier(address.schema, "aion_format").as_bytes()
    # The version is read alone, since a newer format may have changed all the rest.
    found = connection.script(b"SELECT version FROM " + table)
    version = (found.get_value(0, 0) or b"") if found.ntuples == 1 else b""
    if not version.isdigit():
        raise StoreDamaged(f"the table aion_format at {address.shown} gives no version")
    if int(version) > FORMAT_VERSION:
        raise StoreError(
            f"the store at {address.shown} has format {int(version)}, which is newer than this "
            f"release's {FORMAT_VERSION}; upgrade aion-actors"
        )
    count = int(connection.script(b"SELECT shard_count FROM " + table).get_value(0, 0))
    if address.shard_count not in (None, count):
        raise StoreError(
            f"the store at {address.shown} was created with {count} shards, which cannot be "
            "changed; leave aion_shards out"
        )
    return int(version), count
