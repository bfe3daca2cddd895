"""All that the simulator knows of the engine's insides."""

from __future__ import annotations

import contextlib
import math
import types
from collections import defaultdict
from typing import ClassVar, NamedTuple
from unittest import mock

import attrs

from aion_actors.client.catalog import Catalog
from aion_actors.client.gateway import AwaitingGateway, Gateway
from aion_actors.client.neighbours import Neighbours
from aion_actors.client.supervised_run import EngineRuns
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.client.work import AsyncWork
from aion_actors.config.config import Config
from aion_actors.core.policy import Policies, WorkflowPolicy
from aion_actors.history import attributes, rows
from aion_actors.history.chunks import events_of, unpack
from aion_actors.history.outputs import read_span
from aion_actors.history.stream import read_stream as read_stream
from aion_actors.host import feed, feed_writer, following, remote
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.host.node import Node
from aion_actors.host.placement import Placement
from aion_actors.model.errors import CommitInDoubt as CommitInDoubt, StoreError
from aion_actors.model.event_bases import Answer as Answer, Arrival as Arrival, Command as Command
from aion_actors.model.ids import IdSource, shard_of as shard_of
from aion_actors.model.limits import DEFAULT_LIMITS as DEFAULT_LIMITS
from aion_actors.model.settings import check_settings
from aion_actors.model.tokens import Token as Token
from aion_actors.nif import run as run_steps
from aion_actors.protocol.encoding import read_message
from aion_actors.protocol.requests import Ping
from aion_actors.runtime import durable, exits, process, scheduler
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.replies import CallbackReply
from aion_actors.stores.cluster import ClusterStore as ClusterStore
from aion_actors.stores.contract import STREAM_KEY_BYTES, Chunk
from aion_actors.stores.memory import MemoryStore as MemoryStore
from aion_actors.supervision.supervisor import SupervisorServer as SupervisorServer
from aion_actors.workflow import reachable
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.registry import Registry as Registry
from aion_actors.workflow.replaying import replay_runs as replay_runs, stored_runs as stored_runs
from aion_actors.workflow.supervise import SUPERVISOR_TYPE as SUPERVISOR_TYPE, plan_in as plan_in


class VirtualClock(Clock):
    """Like the system's, its wall time can be set back or forward on its own."""

    recheck_seconds = math.inf

    def __init__(self):
        self.elapsed_microseconds = 0
        self.offset_microseconds = 1_893_456_000_000_000

    def monotonic(self):
        return self.elapsed_microseconds / 1e6

    def wall_microseconds(self):
        return self.offset_microseconds + self.elapsed_microseconds

    def real_seconds_until(self, due):
        seconds = due - self.monotonic()
        return seconds if seconds > 5e-7 else 0

    def on_jump(self, callback):
        pass


class SkewedClock(VirtualClock):
    """Another machine's, whose wall time is a little off."""

    def __init__(self, clock, seconds):
        self._clock, self._skew = clock, round(seconds * 1e6)

    elapsed_microseconds = property(lambda self: self._clock.elapsed_microseconds)
    offset_microseconds = property(lambda self: self._clock.offset_microseconds + self._skew)


@contextlib.contextmanager
def simulated(clock, steps_per_slice, snapshot_after, read_ahead, *, has_loops):
    """Put real time on `clock`. Short slices let things happen while a batch is open."""
    # The date stands still, so no feed is swept up as a dead node's.
    time = types.SimpleNamespace(monotonic=clock.monotonic, time=lambda: 0)
    is_long = run_steps.is_long
    with_loop = reachable.with_event_loop if has_loops else lambda guard: guard
    with (
        mock.patch.object(feed, "time", time),
        mock.patch.object(feed_writer, "time", time),
        mock.patch.object(following, "time", time),
        # Nor is an answer, as a dead caller's, when a clock leaps by days.
        mock.patch("aion_actors.core.callers._UNCLAIMED_MICROSECONDS", math.inf),
        mock.patch.object(remote, "time", time),
        mock.patch("aion_actors.client.gateway.time", time),
        mock.patch.object(scheduler, "_STEPS_PER_SLICE", steps_per_slice),
        mock.patch("aion_actors.core.lanes._MOST_READ_AHEAD", read_ahead),
        mock.patch.object(
            run_steps, "is_long", lambda ctx, n: is_long(ctx, min(n, snapshot_after))
        ),
        # One interpreter runs every program, so the engine's scan would give them all a loop.
        mock.patch.object(reachable, "with_event_loop", with_loop),
        mock.patch.object(reachable, "_Walk", _WalkOnce),
        mock.patch("aion_actors.runtime.outlet.ThreadPool", _EagerPool),
    ):
        yield


class _WalkOnce(reachable._Walk):
    """Thousands of engines scan the same code, and would find the same."""

    _found: ClassVar = {}

    def globals_used_by(self, definition):
        key = definition.function, definition.owner
        if key not in self._found:
            used = super().globals_used_by(definition)
            self._found[key] = used, self.may_be_unsafe, self.uses_asyncio
        used, self.may_be_unsafe, self.uses_asyncio = self._found[key]
        return used


class _EagerPool:
    """An interceptor's thread, which is as quick as a thread can be."""

    def __init__(self, scheduler, name, size):
        pass

    def run(self, function, done):
        done(function(), None)

    def close(self):
        pass


def before_each_run(cls, hook):
    """Have ``hook(instance, ctx)`` called as a run's code begins, also after a snapshot."""
    function = cls._aion_definition.function

    async def hooked(instance, ctx, *args):
        hook(instance, ctx)
        return await function(instance, ctx, *args)

    cls._aion_definition = attrs.evolve(cls._aion_definition, function=hooked)


class _Gateway(Gateway):
    def __init__(self, endpoint, wait):
        catalog = Catalog(endpoint, Neighbours(), is_engine=endpoint.node is not None)
        super().__init__(endpoint, catalog, None)
        self._park = wait
        self.awaiting = AwaitingGateway(endpoint, catalog, None)
        self.awaiting.awaiting = self.awaiting

    async def offload(self, work):
        return work()

    async def _read(self, work, timeout_seconds, in_order):
        return work()

    async def pause(self):
        pass

    def _new_reply(self):
        return _Reply()

    async def _wait(self, reply, timeout_seconds):
        if not reply.done:
            await self._park(reply.listeners.append, timeout_seconds)


class _Reply(CallbackReply):
    def __init__(self):
        listeners = self.listeners = []
        super().__init__(lambda: listeners and listeners.pop()())


class Machine:
    """One engine or client without its threads. A client has no `workflows`.

    ``await wait(listen, seconds)`` must give `listen` a function, and return when that is called.
    """

    def __init__(
        self,
        clock,
        store,
        secret,
        wait,
        pools,
        workflows,
        settings,
        policy,
        queues,
        interceptors=(),
    ):
        self._scheduler = scheduler.Scheduler(clock, 1)
        checked, ids = check_settings(settings), IdSource(secret)
        registry = Registry(workflows, checked.limits if workflows else DEFAULT_LIMITS)
        endpoint = self._endpoint = StoreEndpoint(self._scheduler, store, registry, ids)
        self.lease, self._settings = endpoint.lease, checked
        self._node = self._placement = None
        hooks = Interceptors(interceptors)
        if workflows:
            policies = Policies(WorkflowPolicy(**policy))
            config = Config(
                store,
                registry,
                checked,
                None,
                policies,
                thread_pool=lambda _, name, __: pools[name],
                queues=queues,
                interceptors=hooks,
            )
            self._node = endpoint.node = Node(
                self._scheduler, store, config, ids, self.lease, endpoint.subscriptions
            )
            self._node.workers.surroundings.interceptors = hooks
        self._gateway = _Gateway(endpoint, wait)
        self._gateway.interceptors = self._gateway.awaiting.interceptors = hooks
        self.verbs, self.work = AsyncVerbs(self._gateway), AsyncWork(self._gateway)
        self._scheduler.runs = EngineRuns(self._gateway.awaiting)
        self.post = self._scheduler.post
        self.run_pending = self._scheduler.run_pending
        self.shut_down = self._scheduler.shut_down

    @property
    def is_owner(self):
        return bool(self._placement) and self._endpoint.is_node and not self._endpoint.closed

    def has_jobs(self):
        return bool(self._scheduler.ready) or not self._scheduler._inbox.empty()

    def next_alarm_seconds(self):
        heap = self._scheduler.alarms.heap
        return heap[0][0] if heap else math.inf

    async def join(self):
        """As `Membership.begin`, and as each later look of a standby's."""
        if self._placement is None:
            await self._gateway.call(self._node.tree.start)
            grace = self._settings.shutdown_grace
            self._placement = Placement(self._endpoint, self._node, self._gateway, grace)
        await self._placement.step()

    async def catch_up(self):
        with contextlib.suppress(StoreError):
            if self._node.owned:
                await self._gateway.ask(Ping())

    async def keep_place(self):
        try:
            return await self._placement.step()
        except StoreError:
            return self._placement.pause_seconds

    def shards(self):
        return sorted(self._node.owned)

    def epoch(self, shard):
        return self._node.shards.epochs.get(shard)

    def epoch_of(self, workflow_id):
        return self.epoch(self._node.shards.of(workflow_id))

    def waiting_attempts(self):
        """The `Enqueue` of each that has no place yet."""
        return self._node.workers.places.unanswered() if self._node else []

    def attempt_with(self, ticket):
        attempts = self._node.workers.unacknowledged.values() if self.is_owner else ()
        return next((each for each in attempts if each.claim and each.claim.ticket == ticket), None)

    def owns(self, workflow_id):
        return self.is_owner and self._node.shards.of(workflow_id) in self._node.owned

    def holds(self, epochs):
        """Whether it knows that it has just these, and means to keep them."""
        shards, lease = self._node.shards, self.lease
        is_covered = lease.is_running and all(lease.covers(*each) for each in epochs.items())
        return is_covered and shards.epochs == epochs and not shards.leaving

    async def close(self):
        """As an engine does."""
        call, self._scheduler.is_closing = self._gateway.call, True
        if self._node is not None:
            with contextlib.suppress(TimeoutError):
                await call(self._node.drain, timeout_seconds=self._settings.shutdown_grace)
        await call(self._endpoint.close)

    def has_mail(self, shards):
        return self.is_owner and self._node.is_idle and not shards.isdisjoint(self._node.owned)

    def waits_for_store(self):
        return self._endpoint.remote.is_waiting and not self._endpoint.closed

    def poll(self, shards_with_mail):
        """As one tick of the poller's thread."""
        if self.has_mail(shards_with_mail):
            self.post(self._node.notice_mail)
        if self.waits_for_store():
            self.post(self._endpoint.remote.poll)

    def spawn(self, behaviour, *args):
        """Start a plain process, and return a function that says whether it is alive."""
        states = []

        def launch():
            states.append(process.prepare(self._scheduler, behaviour, args, None))
            process.launch(states[0], None)

        self.post(launch)
        return lambda: all(each.alive for each in states)

    def handle_on(self, workflow_id):
        return self._scheduler.runs.by_id(workflow_id)

    def kill(self, rng, *, workflow):
        """Kill a run's process, or one of the engine's own. Returns what that was."""
        cached = self._node.core.cache.runs
        runs = {each.child.pid._state: id for id, each in cached.items() if each.child.pid}
        root = self._scheduler.names.get("aion.engine")
        own = (each for each in self._scheduler.processes if durable.lineage_of(each)[-1] is root)
        others = [each for each in own if each not in runs]
        if not (states := list(runs) if workflow else others):
            return None
        state = rng.choice(states)
        self.post(exits.send_exit, state, None, "kill")
        return runs.get(state) or f"process {others.index(state)} of the engine's tree"

    def wake_for_nothing(self, rng):
        """Notify the core or a run's process, or resume that process with an empty mailbox."""
        node = self._node
        run = rng.choice([None, *node.core.cache.runs.values()])
        if run is None:
            self.post(rng.choice((node.notify, node.notice_mail, node.core.cache.look_again)))
        elif run.child.pid is None or rng.random() < 0.5:
            self.post(run.notify)
        else:
            self.post(self._scheduler.wake, run.child.pid._state)

    def idle_runs(self):
        """By id, for each run whose process is parked: when it is to hibernate."""
        if not self.is_owner:
            return {}
        return {
            id: each.idle_since + self._settings.hibernate_after
            for id, each in self._node.core.cache.runs.items()
            if each.idle_in is not None
        }

    def has_process(self, workflow_id):
        return workflow_id in self._node.core.cache.runs


def has_events(subscription):
    return subscription._has_item()


class Position:
    """Where a workflow's code is in its history."""

    def __init__(self, ctx):
        self._process = ctx._process
        self.watermark = self._process.history.watermark

    turn = property(lambda self: self._process.turn)
    live = property(lambda self: self._process.live)
    has_loop = property(lambda self: self._process.offered_loop is not None)
    dropped = property(lambda self: self._process.gone)


class Head(NamedTuple):
    status: str
    run_id: str
    watermark: int
    pending_signals: int
    cancel_requested: bool


def read_head(store, workflow_id):
    stream = read_stream(store, workflow_id)
    return Head(
        stream.status,
        stream.run_id,
        stream.watermark,
        stream.pending_signals,
        stream.cancel_requested,
    )


def appended(commit):
    """Each stream that a commit writes, the number that it goes on from, and the new events."""
    for each in commit.appends:
        events = events_of(Chunk(each.last_seq, each.events)) if each.events else []
        yield each.workflow_id, each.expected_seq, events


def inbox(store):
    """By position: each request's kind, its target, its bytes and its shard."""
    found = {}
    for shard, position, data in store.inboxes(range(store.shard_count), 1_000_000):
        request = read_message(data).request
        found[position] = (_kind(request), getattr(request, "workflow_id", None), data, shard)
    return found


def deferred(store):
    """What waits in the runs' own queues, in order: each request's kind, target and bytes."""
    stored = rows.each_with_prefix(store, rows.DEFERRED)
    return [(_kind(read_message(d).request), rows.read_deferred_key(k)[0], d) for k, d in stored]


def request_in(data):
    return read_message(data).request


def _kind(request):
    if (name := type(request).__name__) == "Stop":
        return "Terminate" if request.terminate else "Cancel"
    if name == "Step":
        return type(events_of(Chunk(request.seq, request.event))[0]).__name__
    return name


def stopper_in(data):
    """The parent or supervisor that a cancel or a terminate is from, if it is from one."""
    return getattr(read_message(data).request, "parent_id", None)


def shards_written(store, commit):
    """Those that it changes as only their owner may."""
    ids = [*commit.removals, *(each.workflow_id for each in commit.appends if each.expected_seq)]
    return {shard_of(id, store.shard_count) for id in ids} | {at for at, _ in commit.consumed}


def stored_events(store, workflow_id):
    chunks = store.chunks(store.head(workflow_id).stream, 1, 10**9)
    return [event for chunk in chunks for event in events_of(chunk)]


def ids_with_status(store, status):
    found = rows.each_with_prefix(store, rows.INDEX)
    return [
        id.decode()
        for key, id in found
        if rows.read_index_prefix(key[:-STREAM_KEY_BYTES])[1] == status
    ]


def is_owned(store):
    return bool(store.members())


def touches_inbox(commit):
    return bool(commit.posts or commit.consumed)


def touches_deferred(commit):
    return any(key.startswith(rows.DEFERRED) for key in commit.rows)


def derived_rows(store, workflow_ids):
    """The rows of each table, in terms that can be worked out from the histories."""
    ids = {store.head(id).stream: id for id in workflow_ids}
    tables = defaultdict(list)
    for key, value in store.scan(b"\0", b"\xff", 1_000_000):
        table, owner = key[:1], ids.get(key[1 : 1 + STREAM_KEY_BYTES])
        if table == rows.TIMERS:
            due, ordinal = rows.read_timer_key(key)
            tables["timers"].append((*unpack(value)[:2], ordinal, due))
        elif table == rows.WORK:
            tables["work"].append(value.decode())
        elif table == rows.INDEX:
            _, status = rows.read_index_prefix(key[:-STREAM_KEY_BYTES])
            tables["statuses"].append((value.decode(), status))
        elif table == rows.RUNS_OF_TYPE:
            tables["types"].append(value.decode())
        elif table == rows.ENDED:
            tables["ended"].append(unpack(value))
        elif table == rows.ATTRIBUTE_INDEX:
            tables["attributes"].append((value.decode(), key[:-STREAM_KEY_BYTES]))
        elif table == rows.JOINERS:
            tables["joiners"].append((owner, *unpack(value)))
        elif table == rows.OWNED:
            kind, rest = key[1 + STREAM_KEY_BYTES :][:1], key[2 + STREAM_KEY_BYTES :]
            if kind == rows.BACKLOG:
                tables["backlog"].append((owner, int.from_bytes(rest, "big")))
            elif kind in (rows.SIGNAL_KEY, rows.UPDATE_KEY):
                tables["keys"].append((owner, rest.decode()))
            elif kind == rows.OUTPUT_SPAN:
                tables["writers"].append((owner, read_span(key, value).source.run_start))
            elif kind == rows.HEARTBEAT:
                tables["heartbeats"].append((owner, int.from_bytes(rest, "big")))
        elif key.startswith(rows.AWAITED):
            tables["awaited"].append(read_message(value).request)
    return tables


attribute_row = attributes.value_prefix
