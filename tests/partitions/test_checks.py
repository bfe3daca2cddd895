"""The checks must reject what they are there to find."""

import itertools
import math
import random

import pytest

from tests.partitions.checks import Call, check_linearizable, check_timely, most_at_once


def write(entry, began, ended, place=None, outcome="acknowledged"):
    verb = "cast" if place is None else "call"
    return Call(verb, "ledger", began, entry, ended=ended, outcome=outcome, answer=place)


def read(seen, began, ended):
    answer = (len(seen), seen[-1] if seen else None)
    return Call("query", "ledger", began, ended=ended, outcome="acknowledged", answer=answer)


def unknown(entry, began, ended=math.inf):
    return write(entry, began, ended, outcome="unknown")


@pytest.mark.parametrize(
    ("calls", "final"),
    [
        ([write("a", 0, 3), write("b", 1, 2, place=1), read("b", 2.5, 4)], "ba"),
        ([unknown("a", 0, 1), read("", 2, 3), read("a", 4, 5)], "a"),
        ([unknown("a", 0), read("", 2, 3)], ""),
        ([unknown("a", 0, 1), read("a", 2, 3), write("a", 4, 5, place=1)], "a"),
    ],
    ids=["overlapping", "unknown and late", "unknown and never made", "repeated with its key"],
)
def test_a_linearizable_history_passes(calls, final):
    check_linearizable(calls, list(final))


@pytest.mark.parametrize(
    ("calls", "final", "complaint"),
    [
        ([write("a", 0, 1), write("b", 2, 3), read("a", 4, 5)], "ab", "a stale read"),
        ([unknown("a", 0), read("a", 1, 2), read("", 3, 4)], "a", "a stale read"),
        ([write("a", 0, 1)], "aa", "written twice"),
        ([write("a", 0, 1), write("b", 2, 3)], "b", "is lost"),
        ([write("a", 0, 1), write("b", 2, 3)], "ba", "out of order"),
        ([read("a", 0, 1), write("a", 2, 3)], "a", "out of order"),
        ([write("a", 0, 3, place=1), write("b", 1, 2, place=1)], "ab", "wrong place"),
        ([unknown("a", 0), read("a", 1, 2)], "", "not there"),
        ([write("a", 0, 1, outcome="refused")], "a", "refused"),
    ],
)
def test_one_that_is_not_fails(calls, final, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_linearizable(calls, list(final))


def has_an_order(calls, final):
    """The definition itself: some order keeps to real time, and gives every answer."""

    def fits(order):
        state = []
        for number, call in enumerate(order):
            later = order[number + 1 :]
            if any(each.outcome == "acknowledged" and each.ended < call.began for each in later):
                return False
            if call.verb != "query":
                state.append(call.entry)
            elif call.answer[0] != len(state):
                return False
        return state == final

    return any(map(fits, itertools.permutations(calls)))


def test_it_agrees_with_a_search_of_every_order():
    chance, verdicts = random.Random(1), set()

    def span():
        return (began := chance.uniform(0, 3)), began + chance.uniform(0, 4)

    for _ in range(300):
        calls = [chance.choice([write, write, unknown])(entry, *span()) for entry in "abc"]
        calls += [read("abc"[: chance.randrange(4)], *span()) for _ in range(2)]
        verdicts.add(is_right := has_an_order(calls, list("abc")))
        if is_right:
            check_linearizable(calls, list("abc"))
        else:
            with pytest.raises(AssertionError):
                check_linearizable(calls, list("abc"))
    assert verdicts == {True, False}


def test_a_late_answer_fails_unless_its_process_had_paused():
    calls = [Call("query", "ledger", 0, timeout=1, ended=2)]
    with pytest.raises(AssertionError, match="an answer took 2"):
        check_timely(
            calls, [Call("pause", "", 3, ended=4), Call("pause", "", 0, ended=2, caller=1)]
        )
    assert check_timely(calls, [Call("pause", "", 0.5, ended=1.5)]) == 0


def test_a_cast_may_wait_out_an_outage_but_no_longer():
    cast = Call("cast", "ledger", 0, ended=70, outcome="acknowledged")
    calls = [cast, Call("query", "ledger", 0, timeout=1, ended=1)]
    assert check_timely(calls, [], hold_seconds=60) == 0
    with pytest.raises(AssertionError, match="an answer took 70"):
        check_timely(calls, [])


def test_bodies_count_together_only_while_they_overlap():
    assert most_at_once([(0, 2), (1, 4), (2, 3), (5, 6)]) == 2
