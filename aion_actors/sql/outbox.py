"""The application's end of the outbox: writing to it, and dealing with what has been refused."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection

from aion_actors.client.start_options import RunOptions, queueing_of, reuse_of, signal_of
from aion_actors.history.attributes import encode_attributes
from aion_actors.history.starting import microseconds
from aion_actors.model.choices import whole_number
from aion_actors.model.durations import wait_seconds
from aion_actors.model.errors import InvalidValue, StoreError
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.times import to_datetime
from aion_actors.protocol.databases import RefusedMessage
from aion_actors.protocol.encoding import Message, write_message
from aion_actors.protocol.starting import HoldSignal, StartById
from aion_actors.sql.tables import Tables, seal, unseal
from aion_actors.stores.keyring import Keyring
from aion_actors.workflow.definition import Definition

MOST_IDS = 10_000


def start_request(
    definition: Definition,
    args: Sequence[Any],
    options: Mapping[str, Any],
    headers_data: bytes,
    limits: Limits,
    now: int,
    spare_id: str,
) -> StartById:
    queueing = queueing_of("start", options, RunOptions, now)
    id, attributes = options.get("id"), options.get("attributes")
    signal, timeout = options.get("signal"), options.get("run_timeout")
    return StartById(
        spare_id if id is None else check_name(id, "workflow id"),
        definition.name,
        definition.version,
        definition.signature.pack(args, {}, limits),
        None if timeout is None else microseconds(wait_seconds(timeout, "run_timeout")),
        None if attributes is None else encode_attributes(attributes),
        headers_data,
        queueing,
        None if signal is None else signal_of(signal, limits),
        reuse_of(options),
    )


def add(
    connection: Connection,
    tables: Tables,
    keyring: Keyring | None,
    request: StartById | HoldSignal,
    now: int,
) -> None:
    token, message = os.urandom(16), write_message(Message(now, None, request))
    is_start = isinstance(request, StartById)
    row = {
        "token": token,
        "resends": 0,
        "workflow_id": request.workflow_id,
        "what": f"start {request.workflow_type}" if is_start else f"signal {request.name}",  # type: ignore[union-attr]
        "created": now,
        "message": seal(keyring, message, b"message " + token),
    }
    connection.execute(tables.outbox.insert().inline(), row)


def refused(
    connection: Connection, tables: Tables, keyring: Keyring | None, limit: int, after: int
) -> list[RefusedMessage]:
    outbox, found = tables.outbox, []
    columns = (each for each in outbox.c if each is not outbox.c.message)
    query = outbox.select().with_only_columns(*columns).order_by(outbox.c.id).limit(limit)
    for row in connection.execute(query.where(_chosen(tables, None), outbox.c.id > after)):
        try:
            reason = unseal(keyring, row.refusal, b"refusal " + row.token).decode()
        except StoreError as error:
            reason = f"the reason cannot be read: {error}"
        found.append(
            RefusedMessage(row.id, row.workflow_id, row.what, to_datetime(row.created), reason)
        )
    return found


def resend(connection: Connection, tables: Tables, ids: list[int] | None) -> int:
    outbox = tables.outbox
    again = outbox.update().values(refusal=None, store=None, resends=outbox.c.resends + 1)
    return connection.execute(again.where(_chosen(tables, ids))).rowcount


def discard(connection: Connection, tables: Tables, ids: list[int] | None) -> int:
    return connection.execute(tables.outbox.delete().where(_chosen(tables, ids))).rowcount


def checked_ids(ids: Iterable[int] | None) -> list[int] | None:
    if ids is None:
        return None
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InvalidValue(f"ids must be a list of refused messages' ids, not {type(ids).__name__}")
    checked = [whole_number(each, "a message's id", most=2**63 - 1) for each in ids]
    if len(checked) > MOST_IDS:
        raise InvalidValue(f"one call takes {MOST_IDS:,} ids, not {len(checked):,}")
    return checked


def _chosen(tables: Tables, ids: list[int] | None) -> ColumnElement[bool]:
    is_refused = tables.outbox.c.refusal.is_not(None)
    return is_refused if ids is None else is_refused & tables.outbox.c.id.in_(ids)
