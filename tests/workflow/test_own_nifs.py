"""``ctx.nif``: a user's NIF cannot break replay, spin or miss a wake."""

import contextlib
import time
from dataclasses import dataclass
from datetime import timedelta

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS, events_of, wait_for


@dataclass
class Vote:
    voter: str


def quorum(process, needed, within):
    votes = process.local.setdefault("votes", [])
    while len(votes) < needed and (vote := process.take_signal("vote", Vote)) is not None:
        votes.append(vote.payload.voter)
    if len(votes) == needed:
        return ("ok", votes)
    if process.deadline_passed(within):
        return ("error", {"votes": len(votes)})
    return process.request_suspend()


@aion.workflow
async def election(ctx, needed):
    return await ctx.nif(quorum, needed, within="1h")


@contextlib.contextmanager
def running(body):
    """The run of a workflow with that code, on an engine that replays it when it closes."""
    flow = aion.workflow("flow")(body)
    with VirtualEngine([flow]) as engine:
        yield engine, engine.start(flow)


def calling(nif):
    async def body(ctx):
        return await ctx.nif(nif)

    return running(body)


def test_a_nif_is_parked_across_a_restart_and_leaves_no_timer(open_engine):
    run = open_engine(election).start(election, 2)
    run.signal("vote", {"voter": "a"})
    run.signal("vote", "not a vote")
    wait_for(lambda: run.describe().unhandled)
    assert {(each.kind, each.name) for each in run.describe().waiting_for} == {
        ("nif", "quorum"),
        ("signal", "vote"),
        ("timeout", None),
    }
    run = open_engine(election).get(run.id)
    run.signal("vote", Vote("b"))
    assert run.result(PATIENCE_SECONDS) == ["a", "b"]
    assert len(events_of(run, aion.events.TimerStarted)) == 1
    assert len(events_of(run, aion.events.TimerCancelled)) == 1


def test_an_error_is_a_failure_with_its_reason_and_a_retry_gives_the_time_again():
    with VirtualEngine([election]) as engine:
        run, began = engine.start(election, 2), engine.now
        engine.advance("59m")
        run.signal("vote", Vote("a"))
        with pytest.raises(aion.WorkflowFailed) as raised:
            run.result()
        assert engine.now - began == timedelta(hours=1)
        assert (type(raised.value.failure), raised.value.failure.reason) == (
            aion.NifError,
            {"votes": 1},
        )
        run.retry().signal("vote", Vote("b"))
        assert run.result() == ["a", "b"]


def test_a_nif_that_takes_one_signal_an_entry_is_woken_for_each_and_for_no_other():
    def three(process):
        process.local["entries"] = process.local.get("entries", 0) + 1
        if (signal := process.take_signal("n")) is not None:
            process.local.setdefault("taken", []).append(signal.payload)
        is_done = len(process.local.get("taken", ())) == 3
        return ("ok", process.local) if is_done else process.request_suspend()

    async def body(ctx):
        await ctx.receive("go")
        return await ctx.nif(three)

    with running(body) as (_, run):
        for name, payload in [("n", 1), ("n", 2), ("go", 0), ("other", 0), ("n", 3)]:
            run.signal(name, payload)
        assert run.result() == {"entries": 3, "taken": [1, 2, 3]}


def test_nifs_and_a_receive_share_a_signal_s_name_and_each_signal_goes_to_one():
    async def body(ctx):
        calls = [ctx.nif(quorum, 2, "1h") for _ in range(2)]
        *lists, vote = await ctx.gather(*calls, ctx.receive("vote", Vote))
        return sorted([*lists[0], *lists[1], vote.voter])

    with running(body) as (_, run):
        for voter in "abcde":
            run.signal("vote", Vote(voter))
        assert run.result() == list("abcde")


def test_a_deadline_counts_from_the_first_entry_and_wakes_the_nif_once():
    def patient(process):
        process.local.setdefault("entries", []).append(process.now().minute)
        if process.take_signal("begin"):
            process.deadline_passed("10m")
        return (
            ("ok", process.local["entries"])
            if process.take_signal("end")
            else process.request_suspend()
        )

    with calling(patient) as (engine, run):
        first = engine.now.minute
        for name in ("begin", "other", "other", "end"):
            engine.advance("4m")
            run.signal(name)
        assert [(each - first) % 60 for each in run.result()] == [0, 4, 10, 16]


def test_record_computes_once_and_may_read_the_clock():
    computed = []

    def compute():
        computed.append(time.time())
        return Vote(str(computed[-1]))

    def stamp(process):
        vote = process.record("stamp", compute, Vote)
        return ("ok", vote.voter) if process.take_signal("go") else process.request_suspend()

    with calling(stamp) as (engine, run):
        engine.restart()
        run.signal("go")
        assert [float(run.result())] == computed
    assert len(computed) == 1


def test_a_timeout_or_a_cancel_ends_a_parked_nif_and_a_loop_of_ready_ones():
    async def body(ctx):
        with contextlib.suppress(TimeoutError):
            async with ctx.timeout("1m"):
                await ctx.nif(quorum, 1, "1h")
        await ctx.sleep("2h")

    with running(body) as (engine, run):
        engine.advance("2m")
        assert [each.kind for each in run.describe().waiting_for] == ["timer"]
        run.cancel()
        engine.settle()
        assert run.status() == "cancelled"


def raises_a_failure(process):
    raise aion.Failure("from the NIF")


def hides_a_failed_record(process):
    with contextlib.suppress(BaseException):
        process.record("x", lambda: 1 / 0)
    return ("ok", 1)


def waits_for_a_past_deadline(process):
    process.deadline_passed(1)
    return process.request_suspend()


@pytest.mark.parametrize(
    ("nif", "cause"),
    [
        (raises_a_failure, "Failure: from the NIF"),
        (hides_a_failed_record, "ZeroDivisionError"),
        (lambda process: ("ok", time.time()), "time.time"),
        (
            lambda process: ("ok", process.record("x", lambda: process.take_signal("y"))),
            "works only while",
        ),
        (lambda process: ("ok", process.record("x", object)), "record 'x'"),
        (lambda process: ("ok", process.take_signal(7)), "signal name must be a str"),
    ],
)
def test_a_nif_that_raises_crashes_the_workflow_whatever_that_catches(nif, cause):
    async def body(ctx):
        with contextlib.suppress(Exception):
            await ctx.nif(nif)

    with running(body) as (_, run), pytest.raises(aion.WorkflowStalled, match=cause):
        run.result()


async def is_async(process): ...


@pytest.mark.parametrize(
    ("nif", "cause"),
    [
        (lambda process: None, r'must return \("ok", value\).*not None'),
        (lambda process: ["ok", 1], "must return"),
        (lambda process: ("suspended", 1), "must return"),
        (lambda process: process.request_suspend(), "nothing to wake it"),
        (waits_for_a_past_deadline, "nothing to wake it"),
        (is_async, "a plain def"),
        ("quorum", "a plain def"),
    ],
)
def test_a_nif_that_breaks_the_protocol_is_told_how(nif, cause):
    with calling(nif) as (_, run), pytest.raises(aion.WorkflowStalled, match=cause):
        run.result()


def test_a_nif_can_use_neither_ctx_nor_its_process_after_it_has_returned():
    async def uses_ctx(ctx):
        await ctx.nif(lambda process: ("ok", ctx.sleep(1)))

    async def keeps_process(ctx):
        (await ctx.nif(lambda process: ("ok", process))).take_signal("x")

    for body, cause in [(uses_ctx, "a NIF cannot use ctx"), (keeps_process, "works only while")]:
        with running(body) as (_, run), pytest.raises(aion.WorkflowStalled, match=cause):
            run.result()
