"""Writers and readers of streams, and the checks of what is stored and read.

Only some seeds have them. They draw from a generator of their own, so the other seeds take the
course that they would without this file.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import random
from collections import defaultdict, deque

import aion_actors as aion
from aion_actors import StreamItem, StreamReset, events
from aion_actors.history import outputs, rows
from aion_actors.history.stream import read_stream
from aion_actors.model.codec import decode
from aion_actors.model.ids import idempotency_key
from aion_actors.transfer.outputs import check_outputs
from tests.simulation import audit, internals
from tests.simulation.asyncio_steps import OUTCOMES
from tests.simulation.tasks import Died, Task, sleep

NAMES = ("s", "t")
_OWNER = "owner"


def has_streams(seed):
    return seed % 4 == 3


@aion.activity
def aside() -> None:
    """Like every activity, it has its writes made for it by `Streams.work`."""


class Streams:
    def __init__(self, world, seed):
        self._world, self._fail = world, world.fail
        self._rng, self._is_on = random.Random(f"streams {seed}"), has_streams(seed)
        # By id and name: all that has been committed.
        self._entries = {}
        # By idempotency key: the names and values that the step's latest attempt is to write.
        self._latest = {}
        self._bodies = itertools.count()
        # The readers that wait, each with its id and name.
        self._waiting = {}

    def some_steps(self):
        """What to put beside a step of a program."""
        rng = self._rng
        if not self._is_on or rng.random() < 0.6:
            return []
        return [["write", rng.choices(NAMES, k=rng.randint(1, 3))]]

    @contextlib.contextmanager
    def narrating(self, ctx):
        """For the one workflow that is retried."""
        if not self._is_on:
            yield
            return
        write = ctx.stream(_OWNER).write
        write("begins")
        ctx.run(aside)
        try:
            yield
        except (*OUTCOMES, asyncio.CancelledError):
            write("ends")
            raise
        write("ends")

    def some_writes(self, key, is_current):
        """The names and values that a body with this idempotency key is to write."""
        rng, body = self._rng, next(self._bodies)
        names = rng.choices(NAMES, k=rng.choice((0, 1, 2, 5))) if self._is_on else ()
        writes = [(name, [key, body, index]) for index, name in enumerate(names)]
        if is_current:
            self._latest[key] = writes
        return writes

    def work(self, host, attempt, seconds):
        """Write as an attempt's thread would, now and then for that long.

        Returns a function that writes whatever is left.
        """
        is_current = host.is_current(attempt.workflow_id)
        left = deque(self.some_writes(attempt.idempotency_key, is_current))

        def write(count=1):
            for _ in range(0 if host.dead else min(count, len(left))):
                name, value = left.popleft()
                self._world.reached["stream: write of a stopped attempt"] += attempt.cancelled
                attempt.stream(name).write(value)

        for _ in left:
            self._world.after(seconds * self._rng.choice((0, self._rng.random())), write)
        return functools.partial(write, len(left))

    def written(self, commit):
        if not self._is_on:
            return
        for share, (id, _, added) in zip(commit.appends, internals.appended(commit), strict=True):
            history = self._world.record.histories[id]
            if id not in self._entries:
                self._entries[id] = {}
                self._add_readers(history)
            if any(key.startswith(rows.OWNED + share.stream) for key in commit.rows):
                self._read_store(id)
            for event in added:
                if type(event) is events.ActivityCompleted:
                    run = next(e for e in history.runs[::-1] if e.started.seq < event.seq)
                    self._check_completed(id, run, event.ordinal, "a result comes with its items")

    def check_at_rest(self):
        for reader, (id, name) in self._waiting.items():
            self._world.reached["stream: reader waits at rest"] += 1
            if reader.offset < len(self._stored(id, name)) or self._history(id).ended:
                self._fail("a reader is woken", f"one of {name} of {id} is at {reader.offset}")

    def check_writers(self):
        for id in self._entries:
            self._read_store(id)
            history = self._history(id)
            seen = list(audit._observed(self._world, history, history.runs))
            for name in NAMES:
                wrote = [each[2] for each in seen if each[:2] == ["wrote", name]]
                if (kept := [e for e in self._kept(id, name) if type(e) is str]) != wrote:
                    self._fail("a workflow writes once", f"{name} of {id} has {kept}, not {wrote}")
            if history.type == "Owner":
                self._check_narration(history)
            self._check_attempts(id)
            for run in {each.started.seq: each for each in history.runs}.values():
                for ordinal, answer in run.answers.items():
                    if type(answer) is events.ActivityCompleted:
                        self._check_completed(id, run, ordinal, "a last attempt's items stand")

    def _check_narration(self, history):
        kept = self._kept(history.id, _OWNER)
        starts = len({each.started.seq for each in history.runs}) - (not history.head.watermark)
        has_ended = history.status == "completed" or kept[-1:] == ["ends"]
        if kept != ["begins"] * starts + ["ends"] * has_ended:
            self._fail("a workflow writes once", f"{history.id} has {kept} after {starts} starts")

    def _check_attempts(self, id):
        """Whatever has become of a step, what stands of it is the start of one attempt's items."""
        found = defaultdict(list)
        for name in NAMES:
            indexes = defaultdict(list)
            for key, body, index in (e for e in self._kept(id, name) if type(e) is list):
                found[key].append((body, index))
                indexes[key].append(index)
            if any(each != sorted(each) for each in indexes.values()):
                self._fail("items keep their order", f"{name} of {id} has {dict(indexes)}")
        for key, items in found.items():
            if sorted(items) != [(items[0][0], index) for index in range(len(items))]:
                self._fail("one attempt's items stand", f"step {key} of {id} has {items}")

    def _check_completed(self, id, run, ordinal, check):
        key = idempotency_key(run.started.seed, ordinal)
        for name in NAMES:
            wanted = [value for to, value in self._latest[key] if to == name]
            if (kept := [each for each in self._kept(id, name) if each[0] == key]) != wanted:
                self._fail(check, f"step {ordinal} of {id} has {kept} in {name}, not {wanted}")

    def _history(self, id):
        return self._world.record.histories[id]

    def _stored(self, id, name):
        return self._entries[id].get(name, [])

    def _kept(self, id, name):
        values = {}
        for entry in self._stored(id, name):
            if isinstance(entry, StreamItem):
                values[entry.offset] = entry.value
            elif None in [values.pop(offset, None) for offset in entry.discard]:
                self._fail("a reset takes back items", f"{name} of {id} has {entry}")
        return list(values.values())

    def _read_store(self, id):
        store = self._world.record.store
        stream, before, now = read_stream(store, id), self._entries[id], {}
        for name, _ in outputs.read_ends(store, stream):
            pieces = outputs.read_pieces(store, stream, name, 0, 10**6)
            now[name] = [entry for each in pieces for entry in _entries_of(*each)]
            if [each.offset for each in now[name]] != list(range(1, len(now[name]) + 1)):
                self._fail("offsets have no gap", f"{name} of {id} has {now[name]}")
            for entry in now[name][len(before.get(name, ())) :]:
                self._world.trace("    %s %s %s", id, name, entry)
                self._world.reached[f"stream: {type(entry).__name__}"] += 1
                self._world.reached["stream: turn taken back"] += (
                    name == _OWNER and type(entry) is StreamReset
                )
        if any(now.get(name, [])[: len(old)] != old for name, old in before.items()):
            self._fail("an entry never changes", f"{id} had {before}, and has {now}")
        self._entries[id] = now
        try:
            found = rows.each_with_prefix(store, rows.OWNED + stream.key)
            if check_outputs(stream, found, internals.DEFAULT_LIMITS) != stream.output_bytes:
                self._fail("an import would take the streams", f"{id} counts other bytes")
        except aion.InvalidValue as refusal:
            self._fail("an import would take the streams", str(refusal))

    def _add_readers(self, history):
        """An entity never ends, and so nor would its reader."""
        for name in NAMES:
            if not history.is_entity and self._rng.random() < 0.4:
                reading = functools.partial(self._follow, history.id, name)
                seconds = self._rng.choice((0, 0, 0.1, 1))
                self._world.after(seconds, lambda r=reading: Task(self._world, r()))

    async def _follow(self, id, name):
        """Read to the end, from whichever process is there."""
        world, rng = self._world, self._rng
        offset, timeout = rng.randint(0, len(self._stored(id, name))), rng.choice((None, None, 2))
        while True:
            if hosts := [each for each in world.hosts if each.takes_calls]:
                host, reader = rng.choice(hosts), None
                try:
                    run = await host.machine.verbs.get(id)
                    reader = run.stream(name, offset, timeout=timeout)
                    return await self._read(reader, id, name, host)
                except (Died, aion.Closed, aion.StoreError, TimeoutError) as error:
                    if isinstance(error, aion.StoreError) and not world.may_fail(error):
                        raise
                    world.reached["stream: reader went on elsewhere"] += 1
                    offset, timeout = reader.offset if reader else offset, None
            await sleep(world, 0.5)

    async def _read(self, reader, id, name, host):
        while True:
            offset, self._waiting[reader] = reader.offset, (id, name)
            seq = len(self._history(id).events)
            try:
                entry = await _next_entry(reader)
            finally:
                del self._waiting[reader]
            wanted = self._stored(id, name)[offset : offset + 1]
            # A supervisor can restart the run before a frozen node tells the reader of its end.
            has_ended = self._history(id).ended or self._history(id).endings_since(seq)
            if [entry] != (wanted or [None]) or not (entry or has_ended):
                problem = f"{name} of {id} gave {entry} after {offset}, in place of {wanted}"
                self._fail("a reader gets what is stored", problem)
            if entry is None:
                return
            self._world.reached[f"stream: read at {host.role}"] += 1


async def _next_entry(reader):
    """As ``anext``, which would need asyncio."""
    if not reader.buffered:
        await reader._fill(reader._gateway)
    return reader._take() if reader.buffered else None


def _entries_of(last, piece):
    if not piece.values:
        ranges = (range(first, end + 1) for first, end in piece.discard)
        return [StreamReset(last, tuple(itertools.chain(*ranges)))]
    numbered = enumerate(piece.values, last - len(piece.values) + 1)
    return [StreamItem(offset, decode(data)) for offset, data in numbered]


def entries_in(store, id, name):
    pieces = outputs.read_pieces(store, read_stream(store, id), name, 0, 10**6)
    return [entry for each in pieces for entry in _entries_of(*each)]


def standing(entries):
    """The values that no reset has taken back."""
    gone = {offset for each in entries for offset in getattr(each, "discard", ())}
    return [e.value for e in entries if type(e) is StreamItem and e.offset not in gone]
