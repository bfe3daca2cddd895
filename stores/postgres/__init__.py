"""The store that several machines share. Importing it needs the ``postgres`` extra."""

from aion_actors.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
