"""The query pump, and the values that are the same on every replay."""

from collections import deque, namedtuple
from datetime import UTC, datetime

from aion_actors.nif import determinism, outcomes, query_pump
from tests.nif.bench import Bench, ok, signalled

Query = namedtuple("Query", "after_seq handler")


def pump(ctx, queries):
    served = ok(query_pump.pump(ctx, queries, lambda query: query.handler()))
    return [outcome for _, outcome in served]


def test_queries_are_served_in_order_once_their_arrivals_are_revealed(bench, ctx):
    queries = deque([Query(1, lambda: "a"), Query(2, lambda: "b"), Query(1, lambda: "c")])
    assert pump(ctx, queries) == [("ok", "a")]
    assert pump(ctx, queries) == []
    bench.reveal(signalled("go"))
    assert pump(ctx, queries) == [("ok", "b"), ("ok", "c")]


def test_a_handler_that_raises_fails_only_its_own_query(ctx):
    (tag, reason), answer = pump(ctx, deque([Query(1, lambda: 1 / 0), Query(1, lambda: "b")]))
    assert (tag, type(reason.error), answer) == ("error", ZeroDivisionError, ("ok", "b"))
    assert ctx.refusal() is None


def test_a_handler_cannot_pump(ctx):
    [outcome] = pump(ctx, deque([Query(1, lambda: query_pump.pump(ctx, deque(), print))]))
    assert ok(outcome) == ("error", outcomes.ReadOnly("a query handler"))


def test_a_dropped_process_leaves_its_queries_waiting(ctx):
    ctx.close()
    queries = deque([Query(1, print)])
    assert query_pump.pump(ctx, queries, print) == ("error", outcomes.Gone())
    assert len(queries) == 1


def test_now_is_the_time_of_the_last_arrival_revealed_even_in_a_query():
    replay = Bench([])
    assert ok(determinism.now(replay.ctx)) == datetime(1970, 1, 1, 0, 16, 40, 1, UTC)
    replay.reveal(signalled("go"))
    [outcome] = pump(replay.ctx, deque([Query(1, lambda: determinism.now(replay.ctx))]))
    assert ok(ok(outcome)) == datetime(1970, 1, 1, 0, 16, 40, 2, UTC)


def test_uuids_are_distinct_the_same_on_replay_and_take_no_ordinal(ctx):
    replay = Bench([]).ctx
    drawn = [ok(determinism.uuid(ctx)) for _ in range(3)]
    assert [ok(determinism.uuid(replay)) for _ in range(3)] == drawn
    assert (len(set(drawn)), ctx.next_ordinal) == (3, 1)
