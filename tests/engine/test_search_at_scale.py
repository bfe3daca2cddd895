"""`list` against a plain filter, and what a page of it costs."""

import itertools
import random
from datetime import timedelta

import pytest

import aion_actors as aion
from tests.support import wait_for

VALUES = {
    "number": [-2, -0.5, 0, 1, 1.0, 2.5, 7, 2**60],
    "text": ["", "a", "ab", "b"],
    "flag": [False, True],
    "tags": [[], ["a"], ["a", "b"], ["b", "c"]],
}


def kind(name, version):
    @aion.workflow(name=name, version=version)
    async def changing(ctx, changes):
        ctx.set_attributes(**changes)
        await ctx.receive("go")

    return changing


def some_values(rng):
    return {name: rng.choice([None, *values]) for name, values in VALUES.items()}


def populate(engine, rng, clock, version):
    """Start runs, and return what each should be found by."""
    records = []
    for _ in range(100):
        clock.advance(1)
        name, given = rng.choice("xy"), some_values(rng)
        changes = dict(rng.sample(sorted(some_values(rng).items()), 2))
        run = engine.start(name, changes, attributes=given)
        status = rng.choice(["running", "running", "completed", "terminated", "paused", "deleted"])
        run.describe()  # Answered once its first turn has been taken.
        if status in ("completed", "deleted"):
            run.signal("go")
            run.result()
        elif status != "running":
            run.pause() if status == "paused" else run.terminate()
        if status == "deleted":
            run.delete()
        else:
            records.append((run.id, name, version, status, given | changes, run.started_at))
    return records


def some_condition(rng, name):
    if name == "tags":
        return aion.Contains(rng.choice("abcd"))
    low, high = rng.choices(VALUES[name], k=2)
    if rng.random() < 0.4:
        return low
    ends = rng.choice([(low, high), (low, None), (None, high)])
    return aion.Range(*ends, include_low=rng.random() < 0.5, include_high=rng.random() < 0.5)


def meets(value, wanted):
    if value is None:
        return False
    if isinstance(wanted, aion.Contains):
        return wanted.item in value
    if not isinstance(wanted, aion.Range):
        return value == wanted
    low, high = wanted.low, wanted.high
    return (low is None or low < value or (wanted.include_low and low == value)) and (
        high is None or value < high or (wanted.include_high and value == high)
    )


def plain_filter(records, type, version, status, attributes, after, before, limit):
    return [
        id
        for id, its_type, its_version, its_status, values, started_at in reversed(records)
        if type in (None, its_type)
        and version in (None, its_version)
        and (status is None or its_status in status)
        and all(meets(values[name], wanted) for name, wanted in (attributes or {}).items())
        and (after is None or after <= started_at)
        and (before is None or started_at < before)
    ][:limit]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.lmdb_only("slow over a connection")
def test_list_and_count_agree_with_a_plain_filter(open_engine, clock, seed):
    rng, records, workflows = random.Random(seed), [], []
    for version in (1, 2):
        workflows += [kind("x", version), kind("y", version)]
        records += populate(open_engine(*workflows, clock=clock), rng, clock, version)
    engine, hits = open_engine(*workflows, clock=clock), 0
    for _ in range(500):
        names = rng.sample(sorted(VALUES), rng.choice([1, 1, 2, 3]))
        choices = [
            rng.choice("xxxyyyz"),
            rng.choice([1, 2]),
            rng.sample(
                ["running", "completed", "terminated", "paused", "failed"], rng.randrange(4)
            ),
            {name: some_condition(rng, name) for name in names},
            rng.choice(records)[-1],
            rng.choice(records)[-1] + timedelta(microseconds=rng.randrange(2)),
            rng.randrange(40),
        ]
        odds = [0.4, 0.3, 0.3, 0.8, 0.2, 0.2, 0.2]
        filters = [
            each if rng.random() < p else None for each, p in zip(choices, odds, strict=True)
        ]
        expected = plain_filter(records, *filters)
        assert [run.id for run in engine.list(*filters)] == expected, filters
        assert engine.count(*filters) == len(expected)
        hits += bool(expected)
    assert hits > 200


@aion.workflow
async def numbered(ctx, number):
    ctx.set_attributes(number=number, even=number % 2 == 0, tags=["all", str(number)])


@pytest.mark.lmdb_only("slow over a connection")
def test_a_page_reads_as_many_rows_in_a_store_ten_times_the_size(open_watched, monkeypatch):
    engine, store = open_watched(numbered)
    scan, read = store.scan, []

    def counted_scan(*args, **kwargs):
        found = scan(*args, **kwargs)
        read.append(1 + len(found))
        return found

    def costs_at(numbers):
        engine.start_many(numbered, numbers)
        wait_for(lambda: not engine.count(status="running", limit=1))
        middle = next(engine.list(attributes={"number": 200})).started_at
        costs = []
        for filters in [
            {},
            {"type": numbered, "version": 1, "status": "completed"},
            {"started_before": middle},
            {"attributes": {"even": True, "tags": aion.Contains("all")}},
            {"attributes": {"number": aion.Range(100, 130)}},
            {"attributes": {"number": aion.Range(10)}},
            {"attributes": {"number": aion.Range(10), "even": True}, "status": "completed"},
        ]:
            read.clear()
            assert len(list(itertools.islice(engine.list(**filters), 20))) == 20
            costs.append(sum(read))
        return costs

    monkeypatch.setattr(store, "scan", counted_scan)
    small = costs_at(range(400))
    assert costs_at(range(400, 4000)) == small
    assert max(small) < 400
