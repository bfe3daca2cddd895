import math
from datetime import timedelta

import pytest

from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import InvalidValue


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (0, 0),
        (1.5, 1.5),
        (timedelta(days=1, milliseconds=500), 86_400.5),
        ("1h30m", 5400),
        ("50ms", 0.05),
        ("30d", 2_592_000),
        ("1.5s", 1.5),
        ("2w", 1_209_600),
        (" 1 H 30 M ", 5400),
        ("1m5ms", 60.005),
        ("10", 10),
    ],
)
def test_a_duration_becomes_float_seconds(value, seconds):
    assert to_seconds(value) == seconds
    assert type(to_seconds(value)) is float


@pytest.mark.parametrize(
    "value", [True, None, math.nan, "", "h", "1h30", "1y", "1 2s", "nan", b"1s"]
)
def test_junk_is_refused_with_the_name_and_an_example(value):
    with pytest.raises(InvalidValue, match=r"^timeout must be .*'1h30m'"):
        to_seconds(value, "timeout")


@pytest.mark.parametrize("value", [-1, -math.inf, "-5s", timedelta(microseconds=-1)])
def test_a_negative_duration_is_refused(value):
    with pytest.raises(InvalidValue, match="negative"):
        to_seconds(value)


@pytest.mark.parametrize("value", [math.inf, 10**400, "60000w", "9" * 400 + "s", timedelta.max])
def test_more_than_a_thousand_years_is_refused(value):
    with pytest.raises(InvalidValue, match="1000 years"):
        to_seconds(value)
