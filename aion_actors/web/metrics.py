"""The engine's measures in Prometheus's text format."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from aion_actors.model.status import Status
from aion_actors.operations.forms import Nodes, QueueSummary, RunCount
from aion_actors.protocol.measures import BOUNDS_SECONDS, Durations, Reading

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = (*map(str, BOUNDS_SECONDS), "+Inf")
_QUEUE_GAUGES: dict[str, tuple[str, Callable[[QueueSummary], float | None]]] = {
    "depth": ("Runs and attempts that wait for a place.", lambda queue: queue.depth),
    "running": ("Runs and attempts that have a place.", lambda queue: queue.running),
    "oldest_wait_seconds": ("The longest wait now.", lambda queue: queue.oldest_wait_seconds or 0),
    "concurrency": ("How many places there are, if limited.", lambda queue: queue.concurrency),
    "paused": ("Whether the queue is paused.", lambda queue: queue.paused),
    "workers": (
        "Its workers, if it is for workers.",
        lambda queue: None if queue.workers is None else len(queue.workers),
    ),
    "unserved_activities": (
        "Activities that wait, and that no worker has.",
        lambda queue: len(queue.unserved),
    ),
}


class Scrape(Collector):
    """What one scrape found. What it could not read is None, and is left out, not given as 0."""

    def __init__(
        self,
        counts: list[RunCount] | None,
        reading: Reading | None,
        nodes: Nodes | None,
        queues: list[QueueSummary] | None,
        refused: int | None,
    ) -> None:
        self._counts, self._reading, self._nodes = counts, reading, nodes
        self._queues, self._refused = queues, refused

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        counts, reading = self._counts, self._reading
        yield _gauge("store_up", "Whether the store could be read.", counts is not None)
        is_up = reading is not None or _is_left_to_others(self._nodes)
        yield _gauge("engine_up", "Whether the engine answered.", is_up)
        if self._nodes is not None:
            yield from _ownership(self._nodes)
        if counts is not None:
            yield _runs(counts)
        if self._refused is not None:
            yield _gauge("refused_messages", "Refused messages kept in outboxes.", self._refused)
        if self._queues:
            yield from _queues(self._queues)
        if reading is not None:
            yield from _latencies(reading)
            yield from _levels(reading)


def _is_left_to_others(found: Nodes | None) -> bool:
    """Whether a cluster is running, of which this process is no node."""
    leased = [] if found is None else [each for each in found.nodes if each.id is not None]
    return bool(leased) and not any(each.is_self for each in leased)


def _ownership(found: Nodes) -> Iterator[Metric]:
    # A folder's owner, which has no id, is spoken for by every process.
    owned = sum(len(each.shards) for each in found.nodes if each.is_self or each.id is None)
    yield _gauge("nodes", "Live nodes of the store.", len(found.nodes))
    yield _gauge("shards_owned", "Shards that this node owns.", owned)
    yield _gauge("shards_unowned", "Shards that no node owns.", len(found.unowned_shards))


def _runs(counts: list[RunCount]) -> Metric:
    runs = GaugeMetricFamily("aion_runs", "Runs in the store.", labels=["workflow_type", "status"])
    found = {(each.workflow_type, each.status): each.count for each in counts}
    # With the zeros, an alert on a status sees it clear.
    for key in itertools.product(sorted({name for name, _ in found}), Status):
        runs.add_metric([key[0], key[1].value], found.get(key, 0))
    return runs


def _queues(queues: list[QueueSummary]) -> Iterator[Metric]:
    """There may be any number of groups, so none is a label."""
    for name, (meaning, value_of) in _QUEUE_GAUGES.items():
        family = GaugeMetricFamily(f"aion_queue_{name}", meaning, labels=["queue"])
        values = ((each.name, value_of(each)) for each in queues)
        yield _filled(family, {queue: value for queue, value in values if value is not None})


def _latencies(reading: Reading) -> Iterator[Metric]:
    commits = HistogramMetricFamily("aion_commit_duration_seconds", "The time of a commit.")
    _add_durations(commits, [], reading.commits)
    yield commits
    attempts = HistogramMetricFamily(
        "aion_activity_duration_seconds",
        "From an attempt's handing to a worker until it has completed or failed.",
        labels=["activity", "outcome"],
    )
    for name, completed, durations in reading.attempts:
        _add_durations(attempts, [name, "completed" if completed else "failed"], durations)
    yield attempts


def _levels(reading: Reading) -> Iterator[Metric]:
    yield CounterMetricFamily("aion_commit_failures", "Failed commits.", reading.failed_commits)
    yield _gauge("running_activities", "Attempts under way.", reading.running_attempts)
    yield _gauge("resident_runs", "Runs that have a process.", reading.resident_runs)
    yield _gauge("processes", "Live processes of the runtime.", reading.processes)
    yield _gauge("mailbox_messages", "Messages in all mailboxes.", reading.mailbox_messages)
    yield _gauge("mailbox_max_depth", "Messages in the fullest mailbox.", reading.deepest_mailbox)
    depths = GaugeMetricFamily(
        "aion_mailbox_depth", "Messages for a named, supervised process.", labels=["process"]
    )
    yield _filled(depths, reading.mailboxes)
    restarts = CounterMetricFamily(
        "aion_restarts",
        "Children restarted. Unnamed supervisors share a label.",
        labels=["supervisor"],
    )
    yield _filled(restarts, reading.restarts)


def _gauge(name: str, meaning: str, value: int) -> Metric:
    return GaugeMetricFamily(f"aion_{name}", meaning, value)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


def _add_durations(family: HistogramMetricFamily, labels: list[str], durations: Durations) -> None:
    counts, total_seconds = durations
    buckets = list(zip(_BOUNDS, itertools.accumulate(counts), strict=True))
    family.add_metric(labels, buckets, total_seconds)
