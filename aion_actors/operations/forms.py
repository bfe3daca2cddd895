"""What the command prints with ``--json`` and the HTTP API returns. Programs rely on these keys.

They are dataclasses so that the API's schema can be derived from them. A field annotated `Json`
holds a user's value, as `json_values.to_json` gives it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias

from aion_actors.model.status import Status

Json: TypeAlias = Any


@dataclass
class RunSummary:
    """The current run of a workflow id. `updated_at` is the time of its latest event.

    `datetime_attributes` names the attributes that are datetimes, which JSON shows as text.
    """

    id: str
    run_id: str
    workflow_type: str
    version: int
    status: Status
    started_at: datetime
    updated_at: datetime
    attributes: dict[str, Json]
    datetime_attributes: list[str] = field(default_factory=list, kw_only=True)


@dataclass
class FailedAttempt:
    """The latest failure of an activity that is being retried."""

    attempt: int
    failure: str


@dataclass
class ListedRun(RunSummary):
    """`retrying` is of the activity that has failed most often, going by the latest events."""

    retrying: FailedAttempt | None


@dataclass
class RunPage:
    """Runs, newest first. Pass `next` as the cursor to get those after them."""

    runs: list[ListedRun]
    next: str | None


@dataclass
class OpenStep:
    """Something that a run waits for. `due_at` is a timer's, or an activity's next attempt's.

    A queued run waits for its ``delay`` or its ``queue``, whose `due_at` is the end of the delay or
    of the ``queue_timeout``. That wait, and an activity that is in a `queue`, have a `reason` until
    they have a place. So does a wait for a run that is stalled or paused. `seq` is the number of
    the event that scheduled an activity, and `payload_type` is what a signal's payload must fit.
    """

    kind: str
    name: str | None
    since: datetime
    due_at: datetime | None
    attempt: int | None
    last_failure: str | None
    last_traceback: str | None
    last_heartbeat: Json
    held_by: list[str] = field(default_factory=list)
    """For an undo that cannot start yet, the activities that must stop first."""
    queue: str | None = None
    group: str | None = None
    priority: int = 0
    reason: str | None = None
    seq: int | None = None
    payload_type: str | None = None


@dataclass
class UnhandledItem:
    """Something that a run has not dealt with. With a `seq`, it can be discarded by that number."""

    kind: str
    name: str
    reason: str
    seq: int | None
    count: int


@dataclass
class RetrySuggestion:
    """The retry that goes back to where a stalled run's code has left its history.

    `repeats` describes the steps that it forgets. Each is taken again if the code comes to it.
    """

    from_seq: int
    command: str
    repeats: list[str]


@dataclass
class Transition:
    """A change of state, made `count` times by `signal`, or if that is null by a state timeout."""

    source: str
    signal: str | None
    target: str
    count: int
    is_latest: bool


@dataclass
class Machine:
    """Where a state machine stands. `since` is null if it entered `state` before its last snapshot.

    `states` has those that it has entered, in that order, and then the others that its code names.
    """

    state: str
    since: datetime | None
    states: list[str]
    transitions: list[Transition]


@dataclass
class DurableChild:
    """A workflow, or with a `strategy` a nested supervisor. `more` counts children left out.

    `status` is its supervisor's view: ``running``, ``restarting`` or ``down``. `run_status` is that
    of its latest run, as the store has it.
    """

    id: str
    workflow_id: str | None
    workflow_type: str | None
    strategy: str | None
    status: str | None
    restarts: int | None
    last_exit: str | None
    run_status: Status | None = None
    children: list[DurableChild] = field(default_factory=list)
    more: int = 0


@dataclass
class DurableTree:
    """The tree that the run `parent_id` supervises, and `name` its name in the config file.

    With a `problem`, the supervisor has not answered. The children are then those that it began
    with, and their `status`, `restarts` and `last_exit` are null.
    """

    workflow_id: str
    parent_id: str | None
    name: str | None
    strategy: str | None
    run_status: Status
    problem: str | None
    children: list[DurableChild] = field(default_factory=list)
    more: int = 0


@dataclass
class TroubledChild:
    """A child that has failed, timed out, stalled or been paused, and why."""

    id: str
    status: Status
    reason: str | None


@dataclass
class Children:
    """A run's children: how many have each status, and the first 10 that are in trouble.

    With `has_more`, these are of the newest 10,000. The filter ``parent`` lists them all.
    """

    counts: dict[str, int]
    troubled: list[TroubledChild]
    has_more: bool


@dataclass
class EarlierRun:
    """`ending` is the status that it ended with, ``continued_as_new``, or null if neither."""

    run_id: str
    event_count: int
    ended_at: datetime
    ending: str | None


@dataclass
class Original:
    """The workflow `id` and the run that a fork was made of, and the `from_seq` that was given."""

    id: str
    run_id: str
    from_seq: int | None


@dataclass
class RunDetails(RunSummary):
    """`since` is when the run got its status, and `reason` and `traceback` explain a bad one.

    Which signals it waits for is known only while `engine_running`. `snapshot` is an entity's
    state, or a machine's data, as of its last snapshot. Only an open supervisor has a `tree`.
    `streams` has the last offset of each of the id's streams, for the first 100 by name.
    `pending_requests` counts those that wait for a validator, or behind one, or for an engine.
    `next_run_id` is that of a debounced start that waits for this run to end.
    `pending_changes` has each ``cancel``, ``terminate``, ``pause`` and ``resume`` that waits for an
    engine. `children` is null if it has none, or has a `tree`.
    """

    since: datetime
    waiting_for: list[OpenStep]
    pending_signals: int
    event_count: int
    cancel_requested: bool
    reason: str | None
    traceback: str | None
    args: Json
    result: Json
    parent_id: str | None
    schedule: str | None
    engine_running: bool
    unhandled: list[UnhandledItem] = field(default_factory=list)
    suggested_retry: RetrySuggestion | None = None
    snapshot: Json = None
    machine: Machine | None = None
    tree: DurableTree | None = None
    earlier_runs: list[EarlierRun] = field(default_factory=list)
    more_earlier_runs: int = 0
    streams: dict[str, int] = field(default_factory=dict)
    has_more_streams: bool = False
    queue: str | None = None
    group: str | None = None
    priority: int = 0
    pending_requests: int = 0
    next_run_id: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    forked_from: Original | None = None
    pending_changes: list[str] = field(default_factory=list)
    children: Children | None = None


@dataclass
class SettledPromise:
    """Whose promise has been resolved or rejected."""

    workflow_id: str


@dataclass
class EventRecord:
    """One event. `data` has the fields of its class, and `summary` the gist of them in a line."""

    seq: int
    event: str
    family: str
    recorded_at: datetime
    workflow_id: str
    run_id: str
    summary: str
    data: dict[str, Json]


@dataclass
class Gap:
    """In place of events that a reader was too slow for, or that are no longer kept."""

    skipped: int
    event: str = "Lagged"


@dataclass
class ItemRecord:
    """A value that was written to a stream."""

    offset: int
    value: Json


@dataclass
class ResetRecord:
    """The items at the offsets in `discard` are taken back, because their writer runs again."""

    offset: int
    discard: tuple[int, ...]


@dataclass
class EventPage:
    """Events of a run that spans `first_seq` to `last_seq`. The rest begin at `next`."""

    events: list[EventRecord]
    first_seq: int
    last_seq: int
    next: int | None


@dataclass
class ScheduleSummary:
    """`next_at` is null while it is paused, and `last_id` names its latest run.

    `buffered_id` is the id of the run that ``buffer_one`` starts once that one has ended.
    """

    name: str
    workflow: str
    args: Json
    cron: str | None
    every_seconds: float | None
    timezone: str | None
    overlap: str
    catch_up: str
    paused: bool
    next_at: datetime | None
    last_id: str | None
    buffered_id: str | None


@dataclass
class Triggered:
    """What the overlap policy has made of a tick. `id` is its run's, if that has started."""

    id: str | None
    outcome: Literal["started", "buffered", "skipped"]


@dataclass
class WorkerSummary:
    """A worker that has lately asked a queue for work."""

    name: str
    activities: tuple[str, ...]
    concurrency: int
    last_seen: datetime


@dataclass
class QueueSummary:
    """`depth` counts those that wait, and `running` those that have a place. Null is no limit.

    `workers` is null unless the queue is for workers. `unserved` names the activities that wait in
    it and that none of them has.
    """

    name: str
    concurrency: int | None
    rate: str | None
    group_concurrency: int | None
    group_rate: str | None
    paused: bool
    depth: int
    running: int
    oldest_wait_seconds: float | None
    workers: list[WorkerSummary] | None
    unserved: tuple[str, ...]


@dataclass
class TreeNode:
    """A process, or with a null `pid` a child that is down. Only a supervisor has a `strategy`.

    `more` counts the children that are left out. A workflow in a user's tree has a `run_status`.
    `reason` says why a child is down.
    """

    id: str
    name: str | None
    pid: int | None
    label: str | None
    workflow_id: str | None
    strategy: str | None
    restarts: int
    mailbox_depth: int
    waiting: str | None
    location: str | None
    reason: str | None
    children: list[TreeNode]
    more: int
    run_status: Status | None = None


@dataclass
class Tree:
    """The trees of one engine, which is in the process `os_pid` on `host`.

    The last of `roots` is the engine's own. `durable` has the trees of ``ctx.supervise`` on all
    nodes, and `more_durable` counts those that are left out.
    """

    host: str
    os_pid: int
    process_count: int
    roots: list[TreeNode]
    durable: list[DurableTree]
    more_durable: int


@dataclass
class NodeSummary:
    """A running engine. Its `label` is ``host:pid``, and `is_self` if it is the one that answers.

    The one that `runs_schedules` also runs retention and the configured trees. A folder's owner has
    no lease, and so no `id`, age or silence; and no `label` unless it answers.

    A node that `lacks` workflows, which another has besides all of its own, takes no shards.
    """

    id: str | None
    label: str | None
    shards: list[int]
    runs_schedules: bool
    is_self: bool
    age_seconds: float | None
    silent_seconds: float | None
    lacks: list[str]


@dataclass
class Placement:
    """Where a workflow id runs. `node` is null while its shard has no owner."""

    id: str
    shard: int
    node: NodeSummary | None


@dataclass
class Nodes:
    """The live nodes, oldest first. `run` is null unless an id was asked about."""

    shard_count: int
    nodes: list[NodeSummary]
    unowned_shards: list[int]
    run: Placement | None


@dataclass
class RunCount:
    workflow_type: str
    status: Status
    count: int


@dataclass
class Health:
    """`ok` if the store can be read and some engine is running its workflows and can commit.

    `unowned_shards` is how many have no owner, or null if the store cannot be read. While others
    have one it leaves `ok` alone: that is no fault of this process, and a takeover mends it.
    `refused_messages` is how many starts and signals from outboxes are kept as refused.
    """

    ok: bool
    engine_running: bool
    is_owner: bool
    problem: str | None
    unowned_shards: int | None
    refused_messages: int | None = None
