"""The workloads: what each reports, what it should reach, and how much work each side gets."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable

DURABLE_PEERS = ("restate", "dbos-sqlite", "dbos-postgres", "temporal", "temporal-local")


def our_side(group: str) -> str:
    return "aion-postgres" if group.startswith(("postgres", "database")) else "aion"


@dataclasses.dataclass(frozen=True)
class Figure:
    key: str
    title: str
    lower_is_better: bool = False
    reach: float | None = None
    """A bound on our figure, or with `against`, on how many times better than theirs it is."""
    against: tuple[str, ...] = ()
    gain: float | None = None
    """How many times better than the first release it should be. 1 means no worse."""


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    group: str
    stages: tuple[str, ...]
    """Functions that run in turn, each in a new process, over one folder and one server."""
    sizes: dict[str, int]
    counts: str
    """What a size counts."""
    figures: tuple[Figure, ...]
    activity: str = "def"
    once: tuple[str, ...] = ()
    """The sides for which it takes too long to repeat."""
    needs: str | None = None
    quick: tuple[str, ...] = ()
    """The sides that run it in the quick set."""


def _cost(key: str, title: str, reach: float | None = None, against: tuple = (), **more) -> Figure:
    return Figure(key, title, True, reach, against, **more)


def _mailbox(name: str, counts: str, thousands: tuple, *figures: Figure, once=()) -> Workload:
    sides = zip(("aion", "asyncio", "pykka", "erlang"), thousands, strict=True)
    sizes = {side: round(size * 1000) for side, size in sides if size}
    quick = tuple(sizes) if figures[0].reach and not once else ()
    stages = (name.replace("-", "_"),)
    figures = tuple(dataclasses.replace(figure, gain=1) for figure in figures)
    return Workload(name, "mailbox", stages, sizes, counts, figures, once=once, quick=quick)


def _beside_asyncio(title: str, reach: float | None = None) -> Figure:
    return Figure("rate", title, reach=reach, against=("asyncio",))


def _durable(
    name: str, stages: str, counts: str, sizes: tuple, *figures: Figure, **more
) -> Workload:
    by_side = dict(zip(("aion", *DURABLE_PEERS), sizes, strict=False))
    more.setdefault("quick", ("aion",))
    return Workload(name, "durable", tuple(stages.split()), by_side, counts, figures, **more)


def _ours(name: str, group: str, stage: str, size: int, counts: str, *figures: Figure, **more):
    return Workload(name, group, (stage,), {"aion": size}, counts, figures, **more)


def _growth(name: str, size: int, counts: str, each: str) -> Workload:
    return _ours(
        *(f"{name}-growth", "conditions", f"{name}_growth", size, counts),
        _cost("small", f"µs per {each}, at a tenth of the size"),
        _cost("large", f"µs per {each}, at full size"),
        _cost("ratio", f"cost per {each} at tenfold size, times", 1.5),
    )


def _entity(name: str, size: int) -> Workload:
    return _ours(
        *(name, "entities", "entity", size, "messages"),
        _cost("ms", "ms to wake an entity"),
        _cost("events", "its longest history, events"),
        _cost("kib", "its store, KiB"),
    )


def _on_postgres(name: str, stage: str, sizes: tuple, counts: str, figure: Figure, **more):
    by_side = dict(zip(("aion-postgres", "dbos-postgres"), sizes, strict=True))
    figure = dataclasses.replace(figure, against=("dbos-postgres",))
    return Workload(f"postgres-{name}", "postgres", (stage,), by_side, counts, (figure,), **more)


def _database_work(name: str, size: int, counts: str, each: str) -> Workload:
    titles = {
        "server_ms": "ms of the server's CPU",
        "node_ms": "ms of the node's CPU",
        "transactions": "transactions, reads too,",
        "syncs": "syncs",
        "wal_kib": "KiB of WAL",
        "disk_kib": "KiB of tables",
    }
    figures = tuple(_cost(key, f"{title} per {each}") for key, title in titles.items())
    stages = (f"{name.replace('-', '_')}_cost",)
    return Workload(f"{name}-cost", "database", stages, {"aion-postgres": size}, counts, figures)


def _streams(prefix: str, where: str) -> tuple[Workload, Workload]:
    group = f"{prefix}streams"

    def workload(name: str, size: int, *figures: Figure) -> Workload:
        stages, sizes = (f"stream_{name}",), {our_side(group): size}
        return Workload(f"{prefix}stream-{name}", group, stages, sizes, "items", figures)

    rate = Figure("rate", f"stream items/s to another process{where}", reach=20_000)
    delay = _cost("ms", f"ms to a reader in another process, p50{where}", 20)
    silent = _cost("silent_ms", "the same after about a second with no write")
    return workload("rate", 200_000, rate), workload("delay", 100, delay, silent)


def _bulk(prefix: str, stage: str, where: str) -> Workload:
    verbs = ("retry", "signal", "cancel", "terminate", "delete")
    figures = [_cost(verb, f"s for {verb}_many, {where}") for verb in verbs]
    figures.append(_cost("mib", f"most MiB added to the caller's process, {where}"))
    name, group = prefix + stage.replace("_", "-"), f"{prefix}bulk"
    return Workload(name, group, (stage,), {our_side(group): 10_000}, "runs", tuple(figures))


def _outbox(name: str, where: str) -> Workload:
    figures = (
        _cost("ms", f"ms from commit to start, p50, {where}"),
        _cost("worst_ms", "the slowest of those", 100),
        Figure("rate", "starts/s from one transaction"),
        _cost("idle", "% of a core with an empty outbox"),
    )
    return Workload(name, name, ("outbox",), {our_side(name): 5000}, "starts", figures)


_QUICK_SIDES = ("aion", "restate", "dbos-sqlite", "dbos-postgres", "temporal-local")
_KINDS = {"def": "def", "async": "async def"}

# fmt: off
WORKLOADS = (
    _mailbox("one-way", "messages", (200, 200, 30, 200),
             _beside_asyncio("one-way messages/s", 1.2)),
    _mailbox("ping-pong", "round trips", (300, 40, 10, 400),
             _beside_asyncio("ping-pong round trips/s", 4)),
    _mailbox("ring", "hops", (500, 60, 15, 1000), _beside_asyncio("ring of 1,000, hops/s", 4)),
    _mailbox("spawn", "processes", (50, 30, 1.5, 100), _beside_asyncio("spawns/s", 2)),
    _mailbox("idle-processes", "processes", (1000, 20, 2, 100),
             _cost("kib", "KiB per idle process", 1.5), once=("aion",)),
    _mailbox("fan-in", "messages", (300, 200, 30, 500),
             _beside_asyncio("100 senders to one, messages/s")),
    _mailbox("call", "calls", (50, 20, 10, 100),
             _cost("p50", "call latency, p50 µs", None, ("asyncio",)),
             _cost("p99", "call latency, p99 µs", None, ("asyncio",))),
    _mailbox("from-threads", "messages", (100, 40, 30, 0),
             _beside_asyncio("sends from 4 other threads/s")),
    _mailbox("selective", "unmatched messages", (100, 0, 0, 100),
             Figure("receives", "selective receives/s behind a backlog"),
             Figure("calls", "calls/s behind a backlog")),
    _mailbox("restarts", "restarts", (3, 0, 0, 3), Figure("rate", "supervised restarts/s")),
    *(
        _durable(f"workflows-{kind}", "workflows", "workflows", (5000, 1500, 250, 250, 100, 250),
                 Figure("rate", f"workflows of 3 {words} activities/s", False, 50, DURABLE_PEERS,
                        gain=3),
                 activity=kind, quick=_QUICK_SIDES if kind == "def" else ("aion",))
        for kind, words in _KINDS.items()
    ),
    *(
        _durable(f"sequential-{kind}", "sequential", "activities",
                 (2500, 1500, 300, 400, 50, 400),
                 _cost("ms", f"ms per sequential {words} activity", 4.5, DURABLE_PEERS),
                 activity=kind)
        for kind, words in _KINDS.items()
    ),
    _durable("signals", "signals", "runs, at most 100 at once", (1000, 200, 100, 100, 100),
             Figure("rate", "signals/s, 10 to each run", False, 100, DURABLE_PEERS)),
    _durable("children", "children", "children", (8000, 1500, 120, 120, 50),
             Figure("rate", "children/s, one parent", False, 150, DURABLE_PEERS)),
    _durable("recovery", "park_and_die answer_parked", "runs", (500, 500, 500, 500, 500),
             _cost("kib", "KiB per parked run, all in memory", None, DURABLE_PEERS, gain=1),
             _cost("seconds", "s to answer parked runs after a kill", 15, DURABLE_PEERS, gain=1),
             once=("temporal",)),
    *(
        _ours(f"dataclass-{kind}", "programs", "orders", 4000, "workflows",
              Figure("rate", f"workflows of 3 {words} activities/s, a dataclass", gain=3),
              activity=kind, quick=("aion",))
        for kind, words in _KINDS.items()
    ),
    *(
        _ours(f"encrypted-{kind}", "encryption", "encrypted", 7500, "workflows",
              Figure("rate", f"workflows of 3 {words} activities/s, encrypted"),
              Figure("share", "% of the rate without encryption", reach=85), activity=kind)
        for kind, words in _KINDS.items()
    ),
    _ours("asyncio-gather", "asyncio", "gather_cost", 15_000, "steps",
          _cost("handles_ctx", "µs per step in ctx.gather, handles"),
          _cost("handles", "asyncio.gather against it, times", 1.3),
          _cost("coroutines_ctx", "µs per step in ctx.gather, coroutines"),
          _cost("coroutines", "asyncio.gather against that, times", 1.3)),
    dataclasses.replace(_growth("as_completed", 20_000, "activities", "limited step"),
                        name="as-completed-growth", group="asyncio"),
    _ours("unused-loop", "asyncio", "unused_loop", 5000, "workflows",
          _cost("ratio", "cost with a loop that is not used, times", 1.03)),
    _ours("idle-call", "programs", "idle_call", 21, "calls",
          _cost("ms", "ms for a call to an idle owner, p50", 5),
          _cost("wakes", "wake-ups/s of an idle owner", 1)),
    _ours("import", "programs", "import_time", 5, "imports",
          _cost("ms", "ms to import aion_actors", gain=2), quick=("aion",)),
    _ours("list", "programs", "list_time", 5, "commands",
          _cost("ms", "ms for aion list", gain=2), quick=("aion",)),
    *(
        _on_postgres(f"workflows-{kind}", "workflows", (4000, 250), "workflows",
                     Figure("rate", f"workflows of 3 {words} activities/s, PostgreSQL", False, 25),
                     activity=kind)
        for kind, words in _KINDS.items()
    ),
    _on_postgres("sequential", "sequential", (1500, 400), "activities",
                 _cost("ms", "ms per sequential def activity, PostgreSQL")),
    _on_postgres("signals", "signals", (600, 100), "runs, at most 100 at once",
                 Figure("rate", "signals/s, 10 to each run, PostgreSQL")),
    _on_postgres("children", "children", (4000, 120), "children",
                 Figure("rate", "children/s, one parent, PostgreSQL")),
    *(
        Workload(f"distant-{kind}", "database", ("distant_workflows",), {"aion-postgres": 4000},
                 "workflows",
                 (Figure("near", f"workflows of 3 {words} activities/s, on loopback"),
                  Figure("far", "the same with 2 ms added to each round trip"),
                  Figure("ratio", "share of the rate that is kept", reach=0.5),
                  _cost("ms", "ms for select 1 through the relay")),
                 activity=kind)
        for kind, words in _KINDS.items()
    ),
    _database_work("workflow", 4000, "workflows", "workflow of 3 activities"),
    _database_work("remote-workflow", 3000, "workflows", "workflow, from a client"),
    _database_work("lone-step", 2000, "activities", "activity of a lone run"),
    _database_work("child", 4000, "children", "child"),
    *_streams("", ""),
    *_streams("postgres-", ", PostgreSQL"),
    _outbox("outbox", "SQLite"),
    _outbox("postgres-outbox", "PostgreSQL"),
    Workload("queued-workflows", "queues", ("queued",),
             {"aion": 5000, "dbos-sqlite": 200, "dbos-postgres": 200}, "workflows",
             (Figure("rate", "queued workflows/s, 100 groups", False, 25, DURABLE_PEERS),)),
    _ours("queued-share", "queues", "queued_share", 7500, "workflows of each kind",
          Figure("plain", "workflows/s with no queue"),
          Figure("share", "share of that through a queue with limits", reach=0.7),
          Figure("with_rates", "the same with two rates as well")),
    _ours("long-line", "queues", "long_line", 1_000_000, "queued runs",
          _cost("mib", "MiB in the process that queued them", 300),
          Figure("rate", "runs queued/s"), once=("aion",)),
    _ours("dispatch", "queues", "dispatch", 1_000_000, "queued runs",
          _cost("small", "µs per dispatch, 1,000 queued"),
          _cost("large", "µs per dispatch, the long line"),
          _cost("ratio", "dispatch against the short line, times", 1.5),
          _cost("open", "s to open the long line and dispatch"),
          _cost("mib", "MiB after reopening", 300), needs="long-line"),
    _bulk("", "bulk_in_engine", "engine on a folder"),
    _bulk("", "bulk_from_client", "client of a folder"),
    _bulk("postgres-", "bulk_in_engine", "engine on PostgreSQL"),
    _bulk("postgres-", "bulk_from_client", "client of PostgreSQL"),
    _growth("step", 4000, "activities", "step"),
    _growth("child", 5000, "children", "child"),
    _growth("page", 10_000, "runs", "listed page"),
    Workload("through-workers", "workers", ("through_workers",),
             {"aion": 10_000, "celery": 4000, "temporal": 400}, "activities",
             (Figure("wide", "activities/s through 2 workers, 100 to a workflow", False, 1,
                     ("celery",)),
              Figure("wide", "the same against Temporal", False, 10, ("temporal",)),
              Figure("single", "activities/s through 2 workers, a workflow each", False, 1,
                     ("celery",)),
              Figure("single", "that against Temporal", False, 10, ("temporal",)))),
    _ours("beside-busy", "conditions", "beside_busy", 2000, "workflows",
          Figure("alone", "workflows/s alone"),
          Figure("beside", "workflows/s beside a runnable process"),
          Figure("ratio", "share of the rate that is kept", reach=1 / 3)),
    *(
        _ours(f"slow-sync-{kind}", "conditions", "slow_sync", 2000, "workflows",
              Figure("rate", f"workflows/s with a 5 ms sync, {words}"), activity=kind)
        for kind, words in _KINDS.items()
    ),
    _ours("idle", "conditions", "idle", 1000, "parked runs",
          _cost("percent", "% of a core when idle", 1)),
    _entity("entity-young", 100),
    _entity("entity-old", 100_000),
    _ours("million", "large-store", "million", 1_000_000, "parked runs",
          _cost("mib", "MiB in the process that parked them", 300, gain=1),
          _cost("disk", "MiB on disk"),
          Figure("rate", "runs started and parked/s"), once=("aion",)),
    _ours("start-up", "large-store", "start_up", 1_000_000, "parked runs",
          _cost("small", "ms to start, empty store", gain=1),
          _cost("large", "ms to start, large store", gain=1),
          _cost("ratio", "start-up against an empty store, times", 2),
          _cost("percent", "% of a core when idle, large store", 1),
          _cost("mib", "MiB after reopening", 300, gain=1), needs="million"),
)
# fmt: on

GROUPS = tuple(dict.fromkeys(workload.group for workload in WORKLOADS))


def check_names(names: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}"
            raise ValueError(f"there is no {what} {name!r}; {hint}")


def select(names: list[str]) -> list[Workload]:
    """The workloads and groups with those names, and whatever they need, in running order."""
    check_names(names, [*GROUPS, *(workload.name for workload in WORKLOADS)], "workload or group")
    chosen = [each for each in WORKLOADS if each.name in names or each.group in names]
    needed = {workload.needs for workload in chosen}
    return [each for each in WORKLOADS if each in chosen or each.name in needed]
