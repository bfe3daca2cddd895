import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pendulum
import pytest
import pytz

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS
from tests.values.support import relay, through_a_restart

BERLIN = ZoneInfo("Europe/Berlin")
PYTZ_BERLIN = pytz.timezone("Europe/Berlin")
TWICE = datetime(2030, 10, 27, 2, 30)  # The clocks go back, and show this twice.


class UserId(str):
    pass


class Price(Decimal):
    def __new__(cls, amount, currency):
        price = super().__new__(cls, amount)
        price._currency = currency
        return price


class Angle:
    def __init__(self, degrees):
        if not 0 <= degrees < 360:
            raise ValueError("no such angle")
        self.degrees = degrees

    def __repr__(self):
        return f"Angle({self.degrees})"


aion.register_type(Angle, lambda angle: angle.degrees, Angle)


@dataclass
class Course:
    turns: list[Angle]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float, np.mean([1, 2]), 1.5),
        (float, np.float32(0.5), 0.5),
        (float, np.float64("nan"), float("nan")),
        (list[int], [np.int64(2**62), np.uint8(1)], [2**62, 1]),
        (dict[str, bool], {np.str_("a"): np.True_}, {"a": True}),
        (date, np.datetime64("2030-01-31"), date(2030, 1, 31)),
        (dict[str, int], defaultdict(int, a=1), {"a": 1}),
        (dict[str, int], defaultdict(lambda: 5, a=1), {"a": 1}),
        (dict[str, int], Counter("aa"), {"a": 2}),
        (Mapping[str, int], MappingProxyType({"a": 1}), {"a": 1}),
        (bytes, bytearray(b"a"), b"a"),
        (str, UserId("u1"), "u1"),
        (datetime, PYTZ_BERLIN.localize(TWICE, is_dst=True), TWICE.replace(tzinfo=BERLIN)),
        (datetime, PYTZ_BERLIN.localize(TWICE), TWICE.replace(tzinfo=BERLIN, fold=1)),
        (
            datetime,
            PYTZ_BERLIN.localize(datetime(2050, 7, 1)),  # pytz knows no summer time by then.
            datetime(2050, 7, 1, tzinfo=timezone(timedelta(hours=1))),
        ),
        (
            datetime,
            pendulum.datetime(2030, 10, 27, 2, 30, tz="Europe/Berlin"),
            TWICE.replace(tzinfo=BERLIN, fold=1),
        ),
        (date, pendulum.date(2030, 1, 31), date(2030, 1, 31)),
        (timedelta, pendulum.duration(hours=-1, microseconds=1), timedelta(0, -3600, 1)),
        (datetime, "2030-01-31T12:00:00+0000", datetime(2030, 1, 31, 12, tzinfo=UTC)),
        (timedelta, 3600, timedelta(hours=1)),
        (list[timedelta], ["1h30m", 0.5, "-2d"], [timedelta(0, s) for s in (5400, 0.5, -172800)]),
        (float | timedelta | str, 5, 5.0),
    ],
)
def test_a_value_that_is_of_the_annotated_type_without_loss_becomes_that_type(
    open_engine, annotation, value, expected
):
    assert repr(through_a_restart(open_engine, annotation, value)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (defaultdict[str, list[date]], defaultdict(list, a=[date(2030, 1, 31)])),
        (Counter[str], Counter("aab")),
        (OrderedDict[str, int], OrderedDict(b=1, a=2)),
        (deque[int], deque([1, 2])),
        (UserId, UserId("u1")),
        (np.int32, np.int32(7)),
        (pendulum.Date, pendulum.date(2030, 1, 31)),
        (Angle, Angle(90)),
        (Course | None, Course([Angle(1)])),
        (Any, [Angle(90)]),
    ],
)
def test_an_annotation_or_a_registration_brings_the_very_type_back(open_engine, annotation, value):
    back = through_a_restart(open_engine, annotation, value)
    assert (type(back), repr(back)) == (type(value), repr(value))


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (int, np.float64(1.5), "should be int"),
        (np.float32, 0.1, "should be float32"),
        (datetime, np.datetime64("2030-01-31T00:00:00.000000001"), "register_type"),
        (Decimal, Price("1.50", "EUR"), "register_type"),
        (list[int], deque([1], maxlen=1), "register_type"),
        (float, Fraction(1, 3), "register_type"),
        (defaultdict[str, int], defaultdict(lambda: 5), "factory"),
        (timedelta, "soon", "should be timedelta"),
        (timedelta, True, "should be timedelta"),
        (Course, {"turns": [1, 400]}, r"turns\[1\] was refused .* no such angle"),
    ],
)
def test_a_value_that_would_lose_something_is_refused(open_engine, annotation, value, message):
    workflow = relay(annotation)
    with pytest.raises(aion.InvalidValue, match=message):
        open_engine(workflow).start(workflow, value)


@pytest.mark.parametrize("cls", [int, dict, object, "Angle"])
def test_only_a_class_with_no_stored_form_can_be_registered(cls):
    with pytest.raises(aion.InvalidValue):
        aion.register_type(cls, str, str)


def test_such_values_serve_as_results_signals_heartbeats_and_attributes(open_engine):
    @aion.activity(retry=aion.Retry(attempts=2, initial=0))
    def mean() -> float:
        context = aion.current_activity()
        if context.last_heartbeat is None:
            context.heartbeat([np.int64(3), Angle(4)])
            raise ConnectionError
        count, angle = context.last_heartbeat
        return np.mean([count, angle.degrees])

    @aion.workflow
    async def report(ctx):
        return await ctx.run(mean), await ctx.receive("counts", dict[str, int])

    engine = open_engine(report)
    attributes = {"score": np.float32(0.5), "at": pendulum.datetime(2030, 1, 31)}
    run = engine.start(report, attributes=attributes)
    run.signal("counts", defaultdict(int, a=np.int64(1)))
    assert run.result(PATIENCE_SECONDS) == (3.5, {"a": 1})
    assert run.describe().attributes == {"score": 0.5, "at": datetime(2030, 1, 31, tzinfo=UTC)}
    assert engine.count(attributes=attributes) == 1


@pytest.mark.parametrize(
    "due",
    [
        PYTZ_BERLIN.localize(datetime(2100, 1, 1, 1)),
        pendulum.datetime(2100, 1, 1, 1, tz="Europe/Berlin"),
    ],
)
def test_a_datetime_of_another_library_serves_as_a_deadline(due):
    @aion.workflow
    async def wait(ctx):
        await ctx.timer(due)
        return ctx.now()

    with VirtualEngine([wait]) as engine:
        assert engine.start(wait).result() == datetime(2100, 1, 1, tzinfo=UTC)


def test_a_program_that_uses_neither_pydantic_nor_numpy_imports_neither(store_path):
    program = """
import collections, dataclasses, sys, typing
import aion_actors as aion

@dataclasses.dataclass
class Tally:
    counts: typing.Annotated[dict[str, int], "by word"]

@aion.workflow
async def same(ctx, tally: Tally, key: aion.Secret[str]) -> Tally:
    return tally

with aion.Engine(sys.argv[1], [same]) as engine:
    engine.start(same, {"counts": collections.Counter("a")}, "key").result()
    try:
        engine.start(same, 1j, "key")
    except aion.InvalidValue:
        print({"numpy", "pydantic"} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", program, store_path], text=True)
    assert output == "set()\n"
