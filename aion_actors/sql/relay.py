"""Carrying committed rows from the outbox to the engine, on a thread of its own.

It keeps no cursor: it reads the oldest rows that are there, and deletes those that the engine has
taken. The engine's receipts make a repeat harmless (``core/receipts.py``), so it takes no lock.
Only the owner of the first shard relays, as it alone runs schedules. A row is marked with
the store's id before it is delivered, so that a second store on the table cannot take it too.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import Connection, Row, Select, func, select

from aion_actors.client.gateway import Gateway
from aion_actors.model.errors import AionError, Closed, EncryptionKeyError, NoEngine, StoreDamaged
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.model.text import printable
from aion_actors.protocol.requests import Request
from aion_actors.protocol.starting import DeliverOnce, ForgetReceipts, NoteRefusals
from aion_actors.runtime.replies import ThreadReply
from aion_actors.runtime.threads import Ticker
from aion_actors.sql.connections import Connections, Link, problem_of
from aion_actors.sql.sweeping import PAGE_ROWS, receipt_key, spent_receipts, sweep_steps
from aion_actors.sql.tables import seal, unseal
from aion_actors.stores.keyring import Keyring

logger = logging.getLogger("aion_actors")

_POLL_SECONDS = 0.04
_RETRY_SECONDS = 0.5
_WARNING_SECONDS = 60.0
_SWEEP_SECONDS = 60.0
_PAGE_BYTES = 16 * 1024 * 1024
_OF_ANOTHER_STORE = (
    "another store has taken it, and may have carried it out. An outbox feeds one store, so give "
    "each store's Database a prefix of its own"
)


class Relay(Ticker):
    """Without `polls` it works only when told to `catch_up`, and sweeps nothing."""

    def __init__(
        self,
        connections: Connections,
        gateway: Gateway,
        keyring: Keyring | None,
        keep_seconds: float,
        on_close: Callable[[], object],
        *,
        polls: bool,
    ) -> None:
        super().__init__("aion-outbox", self._work)
        self._connections, self._gateway, self._keyring = connections, gateway, keyring
        self._keep_seconds, self._on_close, self._polls = keep_seconds, on_close, polls
        self._endpoint: Any = gateway.endpoint
        self._link, self._outbox = Link(connections), connections.tables.outbox
        name = f"{connections.name} {self._outbox.fullname}"
        self._sender = hashlib.blake2b(name.encode(), digest_size=8).digest()
        self._fence: tuple[bytes, int] | None = None
        # By workflow id: when to try again one that had a passing failure. Its other rows wait.
        self._held: dict[str, float] = {}
        self._oldest = (
            select(self._outbox.c.id, func.length(self._outbox.c.message))
            .where(self._outbox.c.refusal.is_(None))
            .order_by(self._outbox.c.id)
            .limit(PAGE_ROWS)
        )
        self._sweep: Iterator[object] = iter(())
        self._next_sweep = -math.inf if polls else math.inf
        self._warned_at = -math.inf
        self._is_failing = self._is_closing = False

    def catch_up(self) -> bool:
        try:
            has_work = (
                self._is_on and not self._is_failing and self._link.fetch(self._deliverable())
            )
        except Exception:
            return False  # The thread reports it.
        if has_work and self.actor_inbox.empty():
            self.notify()
        return bool(has_work)

    def close(self) -> None:
        self._is_closing = True
        self._on_close()
        super().close()

    def on_stop(self) -> None:
        self._link.close()

    @property
    def _is_on(self) -> bool:
        is_dead = self._is_closing or self._endpoint.has_crashed
        return not is_dead and FIRST_SHARD in self._endpoint.node.owned

    def _work(self) -> float | None:
        try:
            is_busy = self._is_on and (self._deliver_page() | self._sweep_page())
        except Exception as error:
            self._is_failing = True
            self._warn(error)
            return _RETRY_SECONDS
        self._is_failing = False
        return 0.0 if is_busy else _POLL_SECONDS if self._polls else None

    def _deliverable(self) -> Select[Any]:
        now = time.monotonic()
        self._held = held = {id: until for id, until in self._held.copy().items() if until > now}
        return self._oldest.where(self._outbox.c.workflow_id.not_in(held)) if held else self._oldest

    def _deliver_page(self) -> bool:
        """Return whether there was one."""
        if not (sizes := self._link.fetch(self._deliverable())):
            return False
        before = itertools.accumulate((size for _, size in sizes), initial=0)
        ids = [id for (id, _), total in zip(sizes, before, strict=False) if total < _PAGE_BYTES]
        # The fence has to be older than the reading of the rows.
        fence, outbox = self._fence or self._forget([]), self._outbox
        wanted = outbox.select().where(outbox.c.id.in_(ids), outbox.c.refusal.is_(None))
        outcomes: list[tuple[Row[Any], str]] = []
        readable: list[tuple[Row[Any], bytes]] = []
        for row in self._link.fetch(wanted.order_by(outbox.c.id)):
            try:
                message = unseal(self._keyring, row.message, b"message " + row.token)
            except EncryptionKeyError as error:
                self._hold(row.workflow_id, error)
            except StoreDamaged as error:
                outcomes.append((row, f"StoreDamaged: {error}"))
            else:
                if row.workflow_id not in self._held:
                    readable.append((row, message))
        takers = self._claim([row for row, _ in readable], fence[0])
        lines: defaultdict[str, list[tuple[Row[Any], bytes]]] = defaultdict(list)
        for row, message in readable:
            if (taker := takers.get(receipt_key(row))) == fence[0]:
                lines[row.workflow_id].append((row, message))
            elif taker is not None:
                outcomes.append((row, _OF_ANOTHER_STORE))
        replies = [
            self._send(DeliverOnce(id, self._sender, fence, [(receipt_key(r), m) for r, m in line]))
            for id, line in lines.items()
        ]
        for (workflow_id, line), reply in zip(lines.items(), replies, strict=True):
            try:
                refusals = self._wait(reply)
            except AionError as error:
                self._hold(workflow_id, error)
                continue
            if refusals is None:
                self._fence = None
                continue
            outcomes += zip((row for row, _ in line), refusals, strict=False)
            if len(refusals) < len(line):
                self._hold(
                    workflow_id, AionError(f"workflow {workflow_id!r} has no room for a signal")
                )
        if outcomes and not self._endpoint.has_crashed:
            self._settle(outcomes)
        return True

    def _claim(self, rows: list[Row[Any]], store_id: bytes) -> dict[bytes, bytes]:
        """Mark the free ones as this store's. Return each one's store, by its receipt's key."""
        outbox = self._outbox
        chosen = outbox.c.id.in_([row.id for row in rows])

        def write(connection: Connection) -> dict[bytes, bytes]:
            free = outbox.update().where(chosen, outbox.c.store.is_(None))
            connection.execute(free.values(store=store_id))
            marks = select(outbox.c.token, outbox.c.resends, outbox.c.store).where(chosen)
            return {receipt_key(row): row.store for row in connection.execute(marks)}

        return self._link.run(write) if rows else {}

    def _settle(self, outcomes: list[tuple[Row[Any], str]]) -> None:
        outbox = self._outbox
        taken = [row for row, refusal in outcomes if not refusal]
        refused = [(row, refusal) for row, refusal in outcomes if refusal]

        def write(connection: Connection) -> None:
            ids, tokens = [row.id for row in taken], [row.token for row in taken]
            connection.execute(
                outbox.delete().where(outbox.c.id.in_(ids), outbox.c.token.in_(tokens))
            )
            for row, refusal in refused:
                text = seal(self._keyring, printable(refusal).encode(), b"refusal " + row.token)
                same = (outbox.c[name] == getattr(row, name) for name in ("id", "token", "resends"))
                connection.execute(outbox.update().where(*same).values(refusal=text))

        self._link.run(write)
        for row, refusal in refused:
            logger.error(
                "Message %d in %s of %s (%s, for workflow %r) was refused, and is kept: %s",
                *(row.id, outbox.fullname, self._connections.name, printable(row.what)),
                *(row.workflow_id, printable(refusal)),
            )
        if refused or any(row.resends for row in taken):
            self._note_refusals()

    def _note_refusals(self) -> None:
        counting = select(func.count()).where(self._outbox.c.refusal.is_not(None))
        self._wait(self._send(NoteRefusals(self._sender, self._link.fetch(counting)[0][0])))

    def _sweep_page(self) -> bool:
        """Deliveries go on between the pages of a sweep. Return whether there are more."""
        if next(self._sweep, None) is not None:
            return True
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + min(_SWEEP_SECONDS, self._keep_seconds)
            self._sweep = self._sweep_all()
        return False

    def _sweep_all(self) -> Iterator[bool]:
        link, tables, store = self._link, self._connections.tables, self._gateway.store
        self._note_refusals()
        for keys in spent_receipts(link, tables, store, self._sender):
            self._forget(keys)
            yield True
        if self._endpoint.trial:
            return  # A test must not judge the rows of a real store.
        now, keep = time.time_ns() // 1000, round(self._keep_seconds * 1e6)
        store_id = (self._fence or self._forget([]))[0]
        while sweep_steps(link, tables, store, store_id, now, keep):
            yield True

    def _forget(self, keys: list[bytes]) -> tuple[bytes, int]:
        """Return the fence as that leaves it."""
        if (fence := self._wait(self._send(ForgetReceipts(keys)))) is None:
            raise NoEngine("no engine owns the first shard")
        self._fence = (fence[0], fence[1])
        return self._fence

    def _send(self, request: Request) -> ThreadReply[Any]:
        reply: ThreadReply[Any] = ThreadReply()
        self._gateway.send(request, reply)
        return reply

    def _wait(self, reply: ThreadReply[Any]) -> Any:
        while not reply.done and not reply.wait(0 if self._is_closing else _RETRY_SECONDS):
            if self._is_closing:
                raise Closed("the engine is closing")
        return reply.outcome()

    def _hold(self, workflow_id: str, error: Exception) -> None:
        self._held = {**self._held, workflow_id: time.monotonic() + _RETRY_SECONDS}
        self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._is_closing and time.monotonic() >= self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            message = "The outbox in %s is held up, and will be tried again: %s"
            logger.warning(message, self._connections.name, problem_of(error))
