import dataclasses
import enum
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

import aion_actors as aion
from aion_actors.model.codec import encode
from aion_actors.model.shapes import reader
from aion_actors.model.value_json import parse_json
from aion_actors.operations.json_values import dumps, from_json, to_json


class Size(enum.Enum):
    LARGE = "large"


@dataclasses.dataclass
class Order:
    id: UUID
    total: Decimal
    size: Size
    placed: datetime
    tags: set[str]
    by_day: dict[date, int]
    by_number: dict[int, tuple[int, int]]
    wait: timedelta
    photo: bytes
    ratio: float


ORDER = Order(
    UUID(int=7),
    Decimal("12.50"),
    Size.LARGE,
    datetime(2030, 1, 31, 12, tzinfo=UTC),
    {"b", "a"},
    {date(2030, 1, 1): 10**40},
    {3: (1, 2)},
    timedelta(hours=1),
    b"\xff",
    float("inf"),
)


def test_a_record_is_plain_json_wherever_it_can_be():
    assert json.loads(dumps(to_json(ORDER))) == {
        "id": "00000000-0000-0000-0000-000000000007",
        "total": "12.50",
        "size": "large",
        "placed": "2030-01-31T12:00:00+00:00",
        "tags": ["a", "b"],
        "by_day": {"2030-01-01": 10**40},
        "by_number": {"3": [1, 2]},
        "wait": {"$timedelta": [0, 3600, 0]},
        "photo": {"$bytes": "/w=="},
        "ratio": {"$float": "inf"},
    }


def test_what_is_printed_can_be_given_back():
    assert reader(Order)(encode(from_json(parse_json(dumps(to_json(ORDER)))))) == ORDER


@pytest.mark.parametrize(
    "value", [{1: "a", "1": "b"}, {"$int": "1"}, {None: 1}, 10**5000], ids=range(4)
)
def test_what_plain_json_would_spoil_is_tagged(value):
    assert from_json(parse_json(dumps(to_json(value)))) == value


@pytest.mark.parametrize("indent", [None, 2])
def test_controls_and_lone_surrogates_are_escaped(indent):
    value = {"é": ["\x1b[2J\n\x9b\u2028\u202e\ud800\U000e0001"]}
    text = dumps(value, indent=indent)
    assert text.replace("\n", "").isprintable()
    assert ("é" in text, json.loads(text)) == (True, value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_it_is_saved(encoding):
    assert parse_json('{"é":\r\n 1}\r\n'.encode(encoding)) == {"é": 1}


@pytest.mark.parametrize(
    "text", [b'"\xff"', "{", '{"a": 1, "a": 2}', "NaN", "[" * 100_000], ids=len
)
def test_bad_json_is_refused(text):
    with pytest.raises(aion.InvalidValue, match="JSON"):
        parse_json(text)
