import json
import os
import pickle
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.simulation import callers, cluster, elsewhere, programs, sabotage, workers, world
from tests.simulation.seeds import failures_from, is_clustered, simulate

SEEDS = range(300)

_EVENTS = """
    WorkflowStarted WorkflowCompleted WorkflowFailed WorkflowCancelled WorkflowCancelRequested
    WorkflowTerminated WorkflowTimedOut WorkflowContinuedAsNew WorkflowPaused WorkflowResumed
    WorkflowQueued WorkflowAdmitted
    WorkflowStalled WorkflowRevived PatchMarked SearchAttributesUpdated
    ActivityCompleted ActivityFailed ActivityAttemptFailed ActivityCancelled ActivityInterrupted
    ActivityIsolated TimerFired TimerCancelled WithTimeoutCompleted
    SignalReceived SignalDelivered SignalRefused SignalSetAside SignalReturned
    MessageDiscarded WorkLeftUnhandled
    ChildWorkflowCompleted ChildWorkflowFailed ChildWorkflowCancelled ChildWorkflowRefused
    ChildWorkflowJoined ChildWorkflowCancelRequested
    ChildWorkflowRunning ChildWorkflowStopRequested WorkflowRetried StateEntered ValueRecorded
    UpdateCompleted EntityAnswered EntityFailed PromiseResolved PromiseRejected PromiseCancelled
"""
_ROLES = ("owner", "standby", "client")
_BETWEEN_SHARDS = ("SignalSent", "EntityMessageSent", "a child's end", "cancel", "terminate")
WANTED = [
    *(f"step: {each}" for each in programs.KINDS),
    *(f"verb: {each}" for each in (*callers.VERBS, "retry", "replay", "settle")),
    *(f"fault: {each}" for each in (*world.COMMIT_FAULTS, *world.OTHER_FAULTS, "failed read")),
    *(f"fault: {each}" for each in (*cluster.CLUSTER_FAULTS, *workers.WORKER_FAULTS)),
    *(f"between shards: {each}" for each in _BETWEEN_SHARDS),
    *(f"event: {each}" for each in _EVENTS.split()),
    *(f"parent close: {each}" for each in programs.POLICIES),
    *(f"call from: {each}" for each in _ROLES),
    *(f"subscription event at: {each}" for each in _ROLES),
    *(f"caller got: {each}" for each in ("Died", "Closed", "StoreError", "IdConflict")),
    *(f"raised: {each}" for each in ("TimeoutError", "Cancelled", "ChildFailed", "UndoFailed")),
    *(f"dropped: {each}" for each in ("hibernation", "eviction")),
    *(f"snapshot: {each}" for each in ("Tally", "Dial", "aion.supervisor")),
    *(f"tree: Workflow{each}" for each in ("Completed", "Failed", "Cancelled", "Terminated")),
    *(f"asyncio waits for: {each}" for each in ("block", "activity", "timer")),
    *(f"deferred: {each}" for each in ("Update", "Signal", "TimerDue")),
    *(f"deferred while: {each}" for each in ("running", "paused")),
    *(f"stream: read at {each}" for each in _ROLES),
    *(f"queue: {each}" for each in ("pause", "resume", "update")),
    *(
        f"queue: a body in {each}"
        for each in ("mixed", "steps", "activity:gated", "activity:rated")
    ),
    *(f"interceptor: {each}" for each in ("raises", "suppresses", "told of completed")),
    *(f"real worker: {each}" for each in ("a result", "a body was cancelled", "drained")),
    "acknowledged as queued",
    "bulk: a run was done",
    "debounce: calls shared a run",
    "encryption: a commit with 2 key(s) in use",
    "fault: the database fails",
    "fork: made",
    "stream: full",
    "activity: a closure",
    "activity: ran again",
    "cancel: cleaned up",
    "cancel: ignored",
    "child: awaited again",
    "child: by name",
    "commit beside the scheduler",
    "entity: signal",
    "headers: inherited",
    "key: repeated after success",
    "key: repeated in doubt",
    "link: cancelled its run",
    "lock: contended",
    "machine: signal postponed",
    "machine: state timeout",
    "monitor: told of an end",
    "nif: entered again",
    "promise: closed",
    "query at a thawed node",
    "queue: a body in leased",
    "queue: a child",
    "queue: a deadlock was told",
    "queue: a delay ended",
    "queue: a group at its limit",
    "queue: a group waited its turn",
    "queue: a rate held one back",
    "queue: a retry admitted",
    "race: a receive lost",
    "race: a receive won",
    "replay",
    "run: with a loop",
    "run: with no loop",
    "saga: undo",
    "shard: left its node",
    "shard: taken from a live node",
    "shield: outlasted a timeout",
    "store refused: IdTaken",
    "store refused: ShardLost",
    "step: write",
    "stream: StreamReset",
    "stream: reader waits at rest",
    "stream: reader went on elsewhere",
    "stream: turn taken back",
    "stream: write of a stopped attempt",
    "supervised id: restarted",
    "supervisor process: restarted its run",
    "takeover by a standby",
    "time passed with no engine",
    "timeout: nested",
    "tree: backed off",
    "tree: gave up",
    "validator: passed",
    "validator: refused",
    "worker: a result was dropped",
    "worker: a result was taken",
]


@pytest.fixture(scope="module")
def outcomes():
    return [simulate(seed) for seed in SEEDS]


def test_every_promise_holds_for_every_seed(outcomes):
    failures = {each.seed: each.failure for each in outcomes if each.failure}
    assert not failures, "to see one: python -m tests.simulation --seed S"


def test_the_seeds_reach_every_feature_and_fault(outcomes):
    reached = sum((each.reached for each in outcomes), Counter())
    assert [each for each in WANTED if not reached[each]] == []


def test_a_seed_takes_the_same_course_in_any_process(outcomes):
    script = "from tests.simulation.seeds import *; print(*(simulate(s).digest for s in range(20)))"
    for answer in _with_other_hash_seeds("-c", script):
        assert answer.split() == [each.digest for each in outcomes[:20]]


def test_asyncio_replays_alike_with_other_hash_seeds_and_addresses(tmp_path):
    recorded, missing = [], {f"step: {each}" for each in programs.ASYNCIO_KINDS}
    for each in (elsewhere.AsyncioWorld(seed, None) for seed in SEEDS):
        each.run()
        assert each.failure is None
        recorded += elsewhere.recorded_runs(each)
        missing -= {*+each.reached}
        if not missing:
            break
    assert not missing
    (path := tmp_path / "runs").write_bytes(pickle.dumps(recorded))
    seen = sum(len(log) for _, logs in recorded for log in logs.values())
    for answer in _with_other_hash_seeds("-m", "tests.simulation.elsewhere", path):
        assert json.loads(answer) == [[], seen]


def test_a_trace_shows_the_same_course_as_a_sweep(outcomes):
    trace = _python("-m", "tests.simulation", "--seed", "7")
    assert "WorkflowStarted" in trace
    assert trace.endswith(f"digest {outcomes[7].digest}\nseed 7 passed\n")


def test_a_broken_engine_is_caught_and_the_failure_comes_again_from_its_seed(monkeypatch):
    sabotage.answer_before_commits(monkeypatch)
    caught = next(each for each in map(simulate, SEEDS) if each.failure)
    assert caught.failure[0] == "nothing leaves before its commit"
    assert simulate(caught.seed) == caught


@pytest.mark.parametrize(
    ("break_engine", "check", "first"),
    [
        (sabotage.send_steps_twice, "a message is delivered once", 1),
        (sabotage.stop_no_child_of_another_shard, "parent-close policies hold", 19),
        (sabotage.commit_without_epochs, "only an owner writes", 28),
        (sabotage.read_past_a_commit_under_way, "no run stalls without cause", 28),
    ],
)
def test_an_engine_that_is_broken_between_shards_is_caught(monkeypatch, break_engine, check, first):
    break_engine(monkeypatch)
    assert check in failures_from(first, is_clustered)


@pytest.mark.parametrize(
    ("break_engine", "check", "first"),
    [
        (sabotage.forget_restarts_in_snapshots, "no budget is passed", 43),
        (sabotage.forget_state_timeouts_in_snapshots, "a machine misses no event", 31),
        (sabotage.wake_a_nif_only_at_its_deadline, "a NIF misses no wake", 55),
    ],
)
def test_a_broken_supervisor_machine_or_nif_is_caught(monkeypatch, break_engine, check, first):
    break_engine(monkeypatch)
    assert check in failures_from(first)


def _with_other_hash_seeds(*arguments):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda seed: _python(*arguments, PYTHONHASHSEED=seed), ("1", "2")))


def _python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout
