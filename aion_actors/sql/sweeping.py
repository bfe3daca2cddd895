"""Removing the rows of steps, and the receipts of messages, that nothing can ask for again.

No row goes for its age. A step can be attempted again until its run has completed, been followed by
a new one or been deleted, since `retry` keeps a run's keys. The first look at a row notes in `run`
which run its workflow id has then: the step's own, or a later one. Once the id has another, or
none, `run` becomes empty, and the next look removes the row. A row is looked at when it is `due`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, bindparam, exists, or_, select

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import read_stream
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.status import Status
from aion_actors.sql.connections import Link
from aion_actors.sql.tables import Tables
from aion_actors.stores.contract import Store

PAGE_ROWS = 500
_OVER = b""


def receipt_key(row: Any) -> bytes:
    return b"%b%d" % (row.token, row.resends)


def spent_receipts(
    link: Link, tables: Tables, store: Store, sender: bytes
) -> Iterator[list[bytes]]:
    """Yield, a page at a time, the keys of those whose messages no longer wait."""
    outbox, start, stop = tables.outbox, rows.RECEIPTS, rows.after_prefix(rows.RECEIPTS)
    while page := store.scan(start, stop, PAGE_ROWS):
        start = page[-1][0] + b"\0"
        keys = [key[len(rows.RECEIPTS) :] for key, value in page if unpack(value)[0] == sender]
        waiting = select(outbox.c.token, outbox.c.resends).where(
            outbox.c.refusal.is_(None), outbox.c.token.in_([key[:16] for key in keys])
        )
        needed = set(map(receipt_key, link.fetch(waiting))) if keys else set()
        yield [key for key in keys if key not in needed]


def sweep_steps(
    link: Link, tables: Tables, store: Store, store_id: bytes, now: int, keep: int
) -> bool:
    """Look at a page of the rows that are due, and return whether there may be more."""
    steps = tables.steps
    due = select(steps.c.key, steps.c.workflow_id, steps.c.run).where(steps.c.due <= now)
    page = link.fetch(due.where(steps.c.store == store_id).limit(PAGE_ROWS))
    # A row from an HTTP worker names no store. It is taken for ours unless others use the table.
    of_others = select(exists().where(or_(steps.c.store < store_id, steps.c.store > store_id)))
    unnamed = link.fetch(due.where(steps.c.store.is_(None)).limit(PAGE_ROWS))
    if unnamed and not link.fetch(of_others)[0][0]:
        page = [*page, *unnamed]
    run_of = functools.cache(functools.partial(_open_run, store))
    gone, kept = [], []
    for key, workflow_id, noted in page:
        if noted == _OVER:
            gone.append(key)
            continue
        try:
            run = run_of(workflow_id)
        except StoreDamaged:
            run = noted
        kept.append({"row": key, "run": run if noted in (None, run) else _OVER})

    def write(connection: Connection) -> None:
        connection.execute(steps.delete().where(steps.c.key.in_(gone)))
        if kept:
            update = steps.update().where(steps.c.key == bindparam("row"))
            connection.execute(update.values(store=store_id, due=now + max(keep, 1)), kept)

    if page:
        link.run(write)
    return len(page) >= PAGE_ROWS


def _open_run(store: Store, workflow_id: str) -> bytes:
    """Return what tells the id's run from others, if that can still take a step."""
    stream = read_stream(store, workflow_id)
    if stream is None or stream.status is Status.COMPLETED:
        return _OVER
    return b"%b%d" % (stream.key, stream.run_start)
