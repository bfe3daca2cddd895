"""What the recorded calls and answers must show. Times are of the one monotonic clock."""

import collections
import dataclasses
import json
import math

# The product's own quarter of a second, and half a second for a busy machine.
LATENESS_SECONDS = 0.75
# For a call that has no timeout.
LONGEST_SECONDS = 35


@dataclasses.dataclass
class Call:
    """A ledger's `call` or `cast` of an entry, its `query`, a verb on a run, or a "pause"."""

    verb: str
    target: str
    began: float
    entry: str | None = None
    timeout: float | None = None
    ended: float = math.inf
    outcome: str = "unknown"
    """Or "acknowledged", or "refused" if the error said that nothing was recorded."""
    answer: object = None
    caller: int = 0


def read_calls(path):
    """A call has a line when it begins, and another if it ends."""
    latest = dict(map(json.loads, path.read_text().splitlines()))
    return [Call(**fields) for fields in latest.values()]


def check_linearizable(calls, final):
    """Hold one ledger's calls to the entries that it ended with.

    A ledger only grows and no two entries are alike, so `final` gives the one possible order of
    the writes, and each answer gives a read's place among them. Nothing has to be searched for.
    """
    doubled = [entry for entry, count in collections.Counter(final).items() if count > 1]
    assert not doubled, f"written twice: {doubled}"
    # Write n is at place 2n, and a read that saw n writes is at 2n + 1.
    places = {entry: 2 * number for number, entry in enumerate(final, 1)}
    placed, first_tries = [], {}
    for call in sorted(calls, key=lambda call: call.began):
        if call.verb != "query" and call.outcome != "refused":
            first_tries.setdefault(call.entry, call)
        if call.outcome != "acknowledged":
            continue
        if call.verb == "query":
            count, last = call.answer
            seen = final[count - 1 : count] == ([last] if count else [])
            assert seen, f"a read of what is not there: {call}"
            placed.append((2 * count + 1, call.began, call.ended, call))
        else:
            assert call.entry in places, f"an acknowledged write is lost: {call}"
            is_right = call.verb == "cast" or 2 * call.answer == places[call.entry]
            assert is_right, f"a write was told the wrong place: {call}"
            # One that is repeated with its key may have taken effect at any earlier try.
            placed.append((places[call.entry], -math.inf, call.ended, call))
    for entry, place in places.items():
        assert entry in first_tries, f"written, but refused or never sent: {entry}"
        placed.append((place, first_tries[entry].began, math.inf, first_tries[entry]))
    _check_real_time(placed)


def _check_real_time(placed):
    """No call may have ended before one with an earlier place began."""
    latest_began, latest = -math.inf, None
    # Reads that share a place may be in any order, so they go by their ends.
    for _, began, ended, call in sorted(placed, key=lambda each: (each[0], each[2])):
        if ended < latest_began:
            what = "a stale read" if latest.verb == "query" else "a write out of order"
            raise AssertionError(f"{what}: {latest} began after the end of {call}")
        if began > latest_began:
            latest_began, latest = began, call


def check_timely(calls, pauses, hold_seconds=0):
    """Return the most by which a timeout was passed, less the `pauses` of the caller's process."""

    def seconds(call):
        own = (each for each in pauses if each.caller == call.caller)
        lost = sum(
            max(min(each.ended, call.ended) - max(each.began, call.began), 0) for each in own
        )
        return call.ended - call.began - lost

    ended = [call for call in calls if call.ended < math.inf]
    for call in ended:
        most = LONGEST_SECONDS if call.timeout is None else call.timeout + LATENESS_SECONDS
        # Once a cast is in the inbox, it waits out any outage for its owner's answer.
        if (call.verb, call.outcome) == ("cast", "acknowledged"):
            most += hold_seconds
        assert seconds(call) <= most, f"an answer took {seconds(call):.2f} s: {call}"
    return max(seconds(call) - call.timeout for call in ended if call.timeout is not None)


def most_at_once(spans):
    edges = sorted(edge for began, ended in spans for edge in ((began, 1), (ended, -1)))
    running = most = 0
    for _, change in edges:
        running += change
        most = max(most, running)
    return most
