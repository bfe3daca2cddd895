"""Trying a NIF over made-up arrivals."""

import itertools
import random
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

import aion_actors as aion
from aion_actors.testing import SUSPENDED, VirtualEngine, run_nif

START = datetime(2030, 1, 1, tzinfo=UTC)
YES, NO = ("vote", "yes"), ("vote", "no")


def quorum(process, needed, within):
    votes = process.local.setdefault("votes", [])
    while len(votes) < needed and (vote := process.take_signal("vote", str)):
        votes.append(vote.payload)
    if len(votes) == needed:
        return ("ok", votes)
    if process.deadline_passed(within):
        return ("error", "too few votes")
    return process.request_suspend()


def first(process, type=object):
    signal = process.take_signal("go", type)
    return ("ok", signal) if signal else process.request_suspend()


@pytest.mark.parametrize(
    ("arrivals", "outcome"),
    [
        ([YES, "30s", NO], ("ok", ["yes", "no"])),
        ([YES, NO, YES, "1h"], ("ok", ["yes", "no"])),
        ([YES, ("vote", 3), ("other",), 59.999, NO], ("ok", ["yes", "no"])),
        ([YES, 30, timedelta(seconds=30), NO], ("error", "too few votes")),
        ([START + timedelta(minutes=1)], ("error", "too few votes")),
        ([YES, "59s"], SUSPENDED),
        ([], SUSPENDED),
    ],
)
def test_the_outcome_follows_the_arrivals(arrivals, outcome):
    assert run_nif(quorum, 2, within="1m", arrivals=iter(arrivals)) == outcome


def test_a_deadline_that_has_already_come_needs_no_arrival():
    assert run_nif(quorum, 1, 0) == ("error", "too few votes")
    assert run_nif(quorum, 1, START - timedelta(days=1)) == ("error", "too few votes")


def test_a_signal_has_its_sender_and_a_rebuilt_payload():
    @dataclass
    class Point:
        x: int

    outcome = run_nif(first, Point, arrivals=[aion.Signal("go", {"x": 1}, "parent")])
    assert outcome == ("ok", aion.Signal("go", Point(1), "parent"))


def diary(process):
    """Notes what it sees at each entry, until the last of three deadlines."""
    seen = process.local.setdefault("seen", [])
    signal = process.take_signal("go", int)
    passed = [process.deadline_passed(seconds) for seconds in (7, 3, 12)]
    seen.append([process.now(), signal and signal.payload, passed])
    return ("ok", seen) if all(passed) else process.request_suspend()


def test_a_nif_sees_the_same_as_in_an_engine():
    @aion.workflow
    async def keep(ctx):
        return await ctx.nif(diary)

    for seed in range(10):
        choose = random.Random(seed).choice
        arrivals = [choose([1, 2, ("go", n), ("go", "misfit"), ("other", n)]) for n in range(5)]
        with VirtualEngine([keep]) as engine:
            run = engine.start(keep)
            for each in arrivals:
                engine.settle()
                run.signal(*each) if isinstance(each, tuple) else engine.advance(each)
            assert run_nif(diary, arrivals=[*arrivals, "1m"]) == ("ok", run.result())


@pytest.mark.parametrize("error", [KeyError("k"), aion.Failure("no"), aion.NifError("raised")])
def test_what_the_nif_raises_is_raised(error):
    def broken(process):
        if process.take_signal("go"):
            raise error
        return process.request_suspend()

    with pytest.raises(type(error)) as raised:
        run_nif(broken, arrivals=[("go",)])
    assert raised.value is error


async def waits(process):
    return ("ok", None)


@pytest.mark.parametrize(
    ("nif", "message"),
    [
        (lambda process: 3, "must return"),
        (lambda process: process.request_suspend(), "nothing to wake it"),
        (lambda process: ("ok", time.time()), "reads the clock"),
        (waits, "a NIF is a plain def"),
        ("quorum", "a NIF is a plain def"),
    ],
)
def test_a_nif_is_held_to_the_rules_of_an_engine(nif, message):
    with pytest.raises(Exception, match=message):
        run_nif(nif)


def test_a_recorded_value_is_computed_once():
    times = []

    def compute():
        times.append(time.time())
        return times[-1]

    outcome = run_nif(lambda process: ("ok", process.record("time", compute)))
    assert [outcome] == [("ok", each) for each in times]


@pytest.mark.parametrize(
    ("differing", "message"),
    [
        (lambda process, count: ("ok", count), r"\('ok', 0\).*on replay.*\('ok', 1\)"),
        (lambda process, count: ("ok", process.record(f"r{count}", int)), "r0.*r1"),
        (lambda process, count: ("ok", [0][count]), "it raised .*IndexError"),
        (lambda process, count: ("ok", 1) if count else first(process), "stayed suspended"),
    ],
)
def test_a_nif_that_replays_differently_is_caught(differing, message):
    counter = itertools.count()
    with pytest.raises(aion.NonDeterminism, match=f"does not replay: .*{message}"):
        run_nif(lambda process: differing(process, next(counter)))


def test_state_that_is_kept_outside_the_process_is_caught():
    votes = []

    def forgetful(process):
        while vote := process.take_signal("vote"):
            votes.append(vote.payload)
        return ("ok", votes) if len(votes) >= 2 else process.request_suspend()

    with pytest.raises(aion.NonDeterminism, match=r"forgetful.*after 2 signal.*after 0 signal"):
        run_nif(forgetful, arrivals=[YES, NO])


def test_a_nif_may_change_its_arguments():
    def last(process, names):
        return ("ok", names.pop())

    assert run_nif(last, ["a", "b"]) == ("ok", "b")


@pytest.mark.parametrize("make", [object, lambda: float("nan"), lambda: ValueError("no")])
def test_a_value_that_is_unequal_to_its_twin_still_replays(make):
    tag, value = run_nif(lambda process: ("error", make()))
    assert (tag, type(value)) == ("error", type(make()))


@pytest.mark.parametrize(
    ("arrivals", "message"),
    [
        ("30s", "must be a list"),
        ({"vote": "yes"}, "must be a list"),
        (None, "must be a list"),
        (YES, r"no \(name, payload\).*'vote'"),
        ([("vote", 1, 2)], r"no \(name, payload\)"),
        ([("", 1)], "signal name"),
        ([("vote", object())], "object"),
        (["-1s"], "negative"),
        (["1d", START], "the clock reads 2030-01-02"),
        ([datetime(2031, 1, 1)], "zone"),
    ],
)
def test_bad_arrivals_are_refused(arrivals, message):
    with pytest.raises(aion.InvalidValue, match=message):
        run_nif(quorum, 0, "1m", arrivals=arrivals)
