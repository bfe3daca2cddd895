"""An application's database: the real relay, receipts, steps and sweeps, on SQLite in memory.

Their code blocks, so each of its threads is a greenlet here. One gives way between transactions,
where its process may die or freeze. A transaction may fail before its commit or after it.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections import Counter
from typing import ClassVar
from unittest import mock

import greenlet
import sqlalchemy
from sqlalchemy import text

import aion_actors as aion
from aion_actors import events
from aion_actors.client.verbs import Verbs
from aion_actors.history import rows
from aion_actors.sql import Database, connections, database, relay, steps
from tests.simulation import hosts
from tests.simulation.scenario import PAUSES, Scenario
from tests.simulation.tasks import Died, Task, sleep
from tests.simulation.workflows import Declined

WRITES = "a transaction step writes once"
MESSAGES = "a committed message takes effect once, and in order"
KEPT = "the rows of an open run's steps are kept"
SWEPT = "receipts and the rows of steps are swept"

_ENGINE = sqlalchemy.create_engine(
    "sqlite:///file:simulation?mode=memory&cache=shared&uri=true", poolclass=sqlalchemy.QueuePool
)
_DB = Database(_ENGINE)
_TABLES = ("entries", "aion_outbox", "aion_steps")


@functools.cache
def _keeper():
    """The database lasts as long as this connection."""
    connection = _ENGINE.connect().execution_options(isolation_level="AUTOCOMMIT")
    connection.execute(text("CREATE TABLE entries (note TEXT)"))
    _DB.metadata.create_all(connection)
    return connection


def _column(query):
    return [each for (each,) in _keeper().exec_driver_sql(query)]


@_DB.transaction(retry=aion.Retry(50, initial=0.1, factor=1, jitter=False))
def enter(session, note: str, is_declined: bool) -> int:
    session.execute(text("INSERT INTO entries VALUES (:note)"), {"note": note})
    if is_declined:
        raise Declined(note)
    return session.execute(text("SELECT last_insert_rowid()")).scalar()


@aion.workflow
async def booking(ctx, count, seconds):
    entered = []
    for _ in range(count):
        note, is_declined = await ctx.receive("note")
        with contextlib.suppress(Declined):
            entered.append([await ctx.run(enter, note, is_declined), note])
    await ctx.sleep(seconds)
    return entered


class Transactions(Scenario):
    workflows: ClassVar = {"booking": booking}
    jump_seconds = (0.01, 0.6, 3, 100)

    def run(self):
        for table in _TABLES:
            _keeper().exec_driver_sql(f"DELETE FROM {table}")
        _DB._connections.has_tables, self.is_over, clock = True, False, self.clock
        time = types.SimpleNamespace(
            monotonic=clock.monotonic,
            time_ns=lambda: clock.wall_microseconds() * 1000,
            sleep=lambda seconds: _block(sleep(self, seconds)),
        )
        with contextlib.ExitStack() as stack:
            for part, name, stand_in in (
                *((module, "time", time) for module in (connections, database, relay)),
                (steps, "finish", _block),
                (hosts, "_Pool", _Pool),
                (connections.Connections, "turn_to_write", contextlib.nullcontext),
                (connections.Connections, "commit", _commit_with_faults),
            ):
                stack.enter_context(mock.patch.object(part, name, stand_in))
            super().run()

    def new_host(self, name, is_engine):
        host = super().new_host(name, is_engine)
        if is_engine:
            host.machine._node.workers.surroundings.client = Verbs(host.machine._gateway)
            Task(self, _on_a_thread(host, _Relay(host).keep_working))
        return host

    def database_fails(self):
        if not self._faults_left or self.rng.random() > self.plan.commit_fault_rate / 2:
            return False
        self._faults_left -= 1
        self.reached["fault: the database fails"] += 1
        self.trace("fault: the database fails")
        return True

    def _begin_callers(self):
        self._sent = {id: [] for id in "xy"[: self.rng.randint(1, 2)]}
        Task(self, self._operate([Task(self, self._apply(id)) for id in self._sent]))

    async def _apply(self, id):
        """The application starts a run and signals it. Some of its transactions roll back."""
        rng, count = self.rng, self.rng.randint(1, 3)
        with _ENGINE.begin() as connection:
            _DB.start(connection, booking, count, rng.choice((0, 0, 8)), id=id)
            if rng.random() < 0.3:
                _DB.signal(connection, "nobody", "note")
                self.reached["outbox: a message to refuse"] += 1
        for number in range(1000):
            await sleep(self, rng.choice(PAUSES))
            payload = [f"{id}{number}", rng.random() < 0.2]
            with _ENGINE.connect() as connection:
                _DB.signal(connection, id, "note", payload)
                if rng.random() < 0.8:
                    connection.commit()
                    self._sent[id].append(payload)
            if len(self._sent[id]) == count:
                return

    async def _operate(self, applications):
        def is_swept():
            receipts = list(rows.each_with_prefix(self.record.store, rows.RECEIPTS))
            waiting = _column("SELECT id FROM aion_outbox WHERE refusal IS NULL")
            # A row is due by the clock.
            kept = self.wall_clock_is_steady() and _column("SELECT key FROM aion_steps")
            return not (receipts or waiting or kept)

        await self._until(lambda: all(each.done for each in applications))
        await self._until(lambda: all(self._status(id) == "completed" for id in self._sent))
        await self._until(is_swept, SWEPT)
        self.is_over = True

    def check_steps(self):
        for id in (each for each in self._sent if self._status(each) != "completed"):
            (missing,) = _column(
                f"SELECT (SELECT count(*) FROM entries WHERE note LIKE '{id}%')"
                f" - (SELECT count(*) FROM aion_steps WHERE workflow_id = '{id}')"
            )
            if missing:
                self.fail(KEPT, f"{id} is open, and lacks {missing}")

    def _is_planned_failure(self, text, error):
        return "was refused, and is kept" in text or super()._is_planned_failure(text, error)

    def _check_end(self):
        entries = dict(_keeper().exec_driver_sql("SELECT rowid, note FROM entries").all())
        wanted = [note for sent in self._sent.values() for note, declined in sent if not declined]
        for id, sent in self._sent.items():
            history = self._history(id)
            got = [list(each.payload) for each in history if type(each) is events.SignalReceived]
            if got != sent:
                self.fail(MESSAGES, f"{id} got {got}, in place of {sent}")
            elif any(entries.get(row) != note for row, note in history[-1].result):
                self.fail(WRITES, f"{id} was told {history[-1].result} of {entries}")
        if Counter(entries.values()) != Counter(wanted):
            self.fail(WRITES, f"the table has {entries}, in place of {wanted}")
        refused = [each.workflow_id for each in _DB.refused(_keeper())]
        if refused != ["nobody"] * self.reached["outbox: a message to refuse"]:
            self.fail(MESSAGES, f"those for {refused} have been refused")


async def _on_a_thread(host, function):
    """Call `function`, which waits by `_block`."""
    thread = greenlet.greenlet(function)
    thread.host = host
    try:
        waits_for = thread.switch()
        while not thread.dead:
            error = await _catch(waits_for)
            while host.frozen and not host.dead:
                await sleep(host.world, 0.1)
            if host.dead:
                return None
            thread.parent = greenlet.getcurrent()
            waits_for = thread.throw(error) if error else thread.switch()
        return waits_for
    finally:
        # As in a killed process, nothing more of it may have any effect.
        while not thread.dead:
            thread.parent = greenlet.getcurrent()
            thread.throw()


@types.coroutine
def _catch(arrange):
    try:
        yield arrange
    except Died as error:
        return error
    return None


def _block(coroutine):
    """As `finish`, but the coroutine may wait."""
    with contextlib.closing(coroutine):
        try:
            arrange = coroutine.send(None)
            while True:
                try:
                    greenlet.getcurrent().parent.switch(arrange)
                except BaseException as error:
                    arrange = coroutine.throw(error)
                else:
                    arrange = coroutine.send(None)
        except StopIteration as stop:
            return stop.value


def _may_fail():
    host = greenlet.getcurrent().host
    if host.dead:
        raise greenlet.GreenletExit
    if host.world.database_fails():
        raise ConnectionError(hosts.INJECTED)


def _give_way():
    world = greenlet.getcurrent().host.world
    _block(sleep(world, world.rng.choice((0, 0, 0, 0.01, 0.3))))


def _commit_with_faults(self, connection, commit=connections.Connections.commit):
    _may_fail()
    commit(self, connection)
    _give_way()
    _may_fail()


class _Link(connections.Link):
    def run(self, work):
        _may_fail()
        with _ENGINE.begin() as connection:
            value = work(connection)
        _give_way()
        _may_fail()
        return value


class _Relay(relay.Relay):
    def __init__(self, host):
        super().__init__(_DB._connections, host.machine._gateway, None, 2, None, polls=True)
        self._host, self._link = host, _Link(_DB._connections)

    def keep_working(self):
        host, world = self._host, self._host.world
        while not (world.is_over or host.closing or host.dead):
            seconds = self._work() if host.is_open else 1
            _block(sleep(world, seconds and max(seconds, world.rng.choice((0, 0.5, 1)))))

    def _sweep_all(self):
        yield from super()._sweep_all()
        self._host.world.check_steps()

    def _send(self, request):
        self._gateway.send(request, reply := self._gateway._new_reply())
        return reply

    def _wait(self, reply):
        _block(self._gateway._wait(reply, None))
        return reply.outcome()


class _Pool:
    def __init__(self, host):
        self._host = host

    def run(self, function, done):
        return _Work(self._host, function, done)

    def close(self):
        pass


class _Work:
    def __init__(self, host, function, done):
        self._is_queued = True
        Task(host.world, self._run(host, function, done))

    async def _run(self, host, function, done):
        def work():
            _give_way()
            if self.withdraw():
                host.world.reached["transaction: an attempt"] += 1
                verdict = function()
                if not host.dead:
                    host.machine.post(done, verdict, None)

        await _on_a_thread(host, work)

    def withdraw(self):
        queued, self._is_queued = self._is_queued, False
        return queued

    abandon = withdraw
