"""Transactions in an application's own SQL database: steps that write once, and an outbox."""

from aion_actors.protocol.databases import RefusedMessage
from aion_actors.sql.database import Database
from aion_actors.sql.steps import Transaction

__all__ = ["Database", "RefusedMessage", "Transaction"]
