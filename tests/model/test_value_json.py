import contextlib
import json
import math
import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from uuid import UUID

import pytest
from hypothesis import given, strategies as st

from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits
from aion_actors.model.value_json import (
    MAX_READABLE_BYTES,
    dump_json,
    parse_json,
    value_from_json,
    value_to_json,
)
from tests.model import strategies
from tests.model.strategies import BERLIN, Box, Color, Patch, Point, quick

# Exported files hold these forms, so none may change.
GOLDEN = [
    ([None, True, 1, 1.5, "é", {"a": []}], '[null,true,1,1.5,"é",{"a":[]}]'),
    ([2**53 - 1, -(2**53)], '[9007199254740991,{"$int":"-9007199254740992"}]'),
    (-(16**600), '{"$int":"-0x1' + "0" * 600 + '"}'),
    ([1.0, -0.0, -math.inf], '[{"$float":"1.0"},{"$float":"-0.0"},{"$float":"-inf"}]'),
    ([math.nan, -math.nan], '[{"$float":"nan"},{"$float":"nan:fff8000000000000"}]'),
    ("a\ud83d\ude00", '{"$str":["a",55357,56832]}'),
    ("\n\x1b\x85\u2028", r'"\n\u001b\u0085\u2028"'),
    (b"\xff", '{"$bytes":"/w=="}'),
    ({1: 2}, '{"$dict":[[1,2]]}'),
    ({"a": 1, "$int": "1"}, '{"$dict":[["a",1],["$int","1"]]}'),
    (((), {2, 1}, frozenset()), '{"$tuple":[{"$tuple":[]},{"$set":[1,2]},{"$frozenset":[]}]}'),
    ([Decimal("1.50"), Decimal("-sNaN7")], '[{"$decimal":"1.50"},{"$decimal":"-sNaN7"}]'),
    (UUID(int=1), '{"$uuid":"00000000-0000-0000-0000-000000000001"}'),
    (date(2024, 2, 29), '{"$date":"2024-02-29"}'),
    (datetime(2024, 1, 2, tzinfo=UTC), '{"$datetime":"2024-01-02T00:00:00+00:00"}'),
    (
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
        '{"$datetime":"2024-10-27T02:30:00","zone":"Europe/Berlin","fold":1}',
    ),
    (
        time(1, tzinfo=timezone(timedelta(microseconds=-1), "X")),
        '{"$time":"01:00:00-00:00:00.000001","offset_name":"X"}',
    ),
    (timedelta(-1, 2, 3), '{"$timedelta":[-1,2,3]}'),
    (
        [Path("a"), PurePosixPath("a"), PureWindowsPath("a")],
        '[{"$path":"a"},{"$posix_path":"a"},{"$windows_path":"a"}]',
    ),
    (Box(1), '{"$record":"Box","fields":{"item":1}}'),
    (Patch(), '{"$record":"Patch","fields":{"a":0},"unset":["a"]}'),
    (Point(1, 2), '{"$named_tuple":"Point","fields":{"x":1,"y":2}}'),
    (Color.RED, '{"$enum":"Color","value":1}'),
]
WORDS = {word for _, text in GOLDEN for word in re.findall('"([^"]*)"', text)} | {"$stored"}
stored = strategies.stored_values | strategies.stored_calls | strategies.stored_failures


@pytest.mark.parametrize(("value", "text"), GOLDEN, ids=[text[:40] for _, text in GOLDEN])
def test_the_json_form_never_changes(value, text):
    assert dump_json(value_to_json(encode(value))) == text
    assert value_from_json(parse_json(text)) == encode(value)


def as_a_double(text):
    number = float(text)
    return int(number) if number.is_integer() else number


@quick
@given(stored)
def test_the_same_bytes_come_back_through_a_reader_that_has_only_doubles(data):
    (line,) = dump_json(value_to_json(data)).encode().decode().splitlines()
    rewritten = json.dumps(json.loads(line, parse_int=as_a_double, parse_float=as_a_double))
    assert value_from_json(parse_json(rewritten)) == data


@quick
@given(st.binary(max_size=40) | strategies.damaged(stored))
def test_any_bytes_have_a_json_form_or_raise_invalid_value(data):
    with contextlib.suppress(InvalidValue):
        dump_json(value_to_json(data)).encode()


@quick
@given(st.sampled_from(GOLDEN), st.data())
def test_any_json_is_a_value_or_raises_invalid_value(golden, data):
    form = data.draw(strategies.altered(json.loads(golden[1]), strategies.any_json(WORDS)))
    try:
        value = value_from_json(form)
    except InvalidValue:
        return
    assert value_from_json(value_to_json(value)) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a":[{"$nope":1}]}', "value['a'][0] has the unknown tag '$nope'"),
        ('{"$int":"1","b":2}', "has no part 'b'"),
        ('{"$set":[1,true]}', "two of its keys or members are equal"),
        ('{"$dict":[[[],1]]}', "unhashable"),
        ('{"$dict":["ab"]}', "each entry must be [key, value]"),
        ('{"$bytes":"a b"}', "is not a valid $bytes"),
        ('{"$time":"01:00:00.1234567"}', "up to six decimals"),
        ('{"$time":"01:00:00Z","zone":"UTC"}', "a zone goes without an offset"),
        ('{"$time":"01:00:00","zone":"Europe"}', "no time zone is named 'Europe'"),
        ('{"$record":"Box"}', "it lacks its fields"),
        ('{"$stored":"wQ=="}', "not a readable value"),
        ('{"a":1,"a":2}', "the key 'a' is repeated"),
        ("NaN", 'write NaN as {"$float": "nan"}'),
        ("1e999", "too large for a float"),
        ("[" * 101 + "]" * 101, "max_value_depth"),
        ("[" * 200_000, "nested deeper"),
    ],
    ids=lambda text: text[:30],
)
def test_json_that_would_lose_or_guess_something_is_refused(text, message):
    with pytest.raises(InvalidValue, match=re.escape(message)):
        value_from_json(parse_json(text))


def test_a_large_value_is_given_as_its_stored_bytes():
    data = encode("\0" * MAX_READABLE_BYTES)
    form = value_to_json(data)
    assert len(dump_json(form)) < 1.5 * len(data)
    assert value_from_json(form) == data
    with pytest.raises(InvalidValue, match="max_value_bytes"):
        value_from_json(form, Limits(max_value_bytes=100))


@pytest.mark.parametrize(
    "wrap",
    [lambda inner: {1: inner}, lambda inner: frozenset([inner]), Box],
    ids=["dict", "set", "record"],
)
def test_a_value_at_the_depth_limit_comes_back(wrap):
    value = None
    for _ in range(100):
        value = wrap(value)
    back = value_from_json(parse_json(dump_json(value_to_json(encode(value)))))
    assert back == encode(value)
    assert decode(back) == decode(encode(value))
