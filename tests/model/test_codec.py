import contextlib
import dataclasses
import enum
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID

import pydantic
import pytest
from hypothesis import given, strategies as st

from aion_actors.model.codec import decode, encode, same_value
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits
from tests.model.strategies import BERLIN, Box, Color, Patch, Point, keys, ordered_values, quick


@dataclasses.dataclass(frozen=True)
class Bag:
    item: Any


class Size(enum.IntEnum):
    SMALL = 1


GOLDEN = [
    (None, "c0"),
    ([True, 1, 1.0, "a", b"a"], "95 c3 01 cb3ff0000000000000 a161 c40161"),
    ({"a": -1}, "81 a161 ff"),
    (2**64 - 1, "cf ffffffffffffffff"),
    (2**64, "c70901 010000000000000000"),
    (-(2**63) - 1, "c70901 ff7fffffffffffffff"),
    ("\ud800", "a3 eda080"),
    (Decimal("1.50"), "d602 312e3530"),
    (UUID(int=1), "d803 00000000000000000000000000000001"),
    (date(2024, 2, 29), "d604 07e8 02 1d"),
    (time(1, 2, 3, 4), "d705 01 02 03 00000004 00"),
    (time(tzinfo=UTC), "c71105 0000000000000000 4f 0000000000000000"),
    (time(tzinfo=timezone(timedelta(0), "X")), "c71205 0000000000000000 4e 0000000000000000 58"),
    (
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
        "c71a06 07e80a1b 021e00 00000000 01 5a 4575726f70652f4265726c696e",
    ),
    (timedelta(-1, 2, 3), "c70c07 ffffffff 00000002 00000003"),
    (Path("a"), "d408 61"),
    (PurePosixPath("a"), "d409 61"),
    (PureWindowsPath("a"), "d40a 61"),
    ((1,), "92 c70010 01"),
    ({2, 1}, "93 c70011 01 02"),
    (frozenset({1}), "92 c70012 01"),
    ({(1,): 2}, "93 c70013 92c7001001 02"),
]
GOLDEN_NAMED = [
    (Box(1), "93 c70014 a3426f78 81 a46974656d 01", {"item": 1}),
    (Patch(), "94 c70014 a55061746368 81 a161 00 91a161", {"a": 0}),
    (Point(1, 2), "93 c70015 a5506f696e74 82 a17801 a17902", (1, 2)),
    (Color.RED, "93 c70016 a5436f6c6f72 01", 1),
]


@pytest.mark.parametrize(("value", "stored"), GOLDEN, ids=[stored for _, stored in GOLDEN])
def test_the_stored_format_never_changes(value, stored):
    assert encode(value) == bytes.fromhex(stored)
    assert repr(decode(bytes.fromhex(stored))) == repr(value)


@pytest.mark.parametrize(("value", "stored", "data"), GOLDEN_NAMED)
def test_classes_are_stored_with_a_short_name_and_decode_as_plain_data(value, stored, data):
    assert encode(value) == bytes.fromhex(stored)
    assert repr(decode(bytes.fromhex(stored))) == repr(data)


@quick
@given(ordered_values)
def test_values_come_back_exactly(value):
    assert repr(decode(encode(value))) == repr(value)


@quick
@given(st.sets(keys), st.frozensets(keys))
def test_sets_come_back_with_their_members(a, b):
    for sent, back in zip((a, b), decode(encode((a, b))), strict=True):
        assert type(back) is type(sent)
        assert sorted(map(repr, back)) == sorted(map(repr, sent))


@pytest.mark.parametrize("item", [1, 2**70, 1.5, "a", None, Decimal(1), (1,), {"a": [1]}])
def test_long_uniform_collections_come_back(item):
    value = [[item] * 100, dict.fromkeys(range(100), item)]
    assert decode(encode(value)) == value


@quick
@given(st.binary(max_size=40))
def test_arbitrary_bytes_decode_or_raise_invalid_value(data):
    with contextlib.suppress(InvalidValue):
        encode(decode(data))


@quick
@given(st.data())
def test_damaged_values_decode_or_raise_invalid_value(data):
    stored = bytearray.fromhex(data.draw(st.sampled_from(GOLDEN + GOLDEN_NAMED))[1])
    stored[data.draw(st.integers(0, len(stored) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(InvalidValue):
        encode(decode(bytes(stored)))


@pytest.mark.parametrize(
    "stored", ["", "0101", "c70010", "9201c70010", "d47f00", "92c7001401", "91" * 5000 + "00"]
)
def test_malformed_bytes_are_refused(stored):
    with pytest.raises(InvalidValue, match="not a readable value"):
        decode(bytes.fromhex(stored))


def test_bytes_that_look_like_a_tag_are_only_bytes():
    assert decode(encode([b"\xc7\x00\x14"])) == [b"\xc7\x00\x14"]


def test_records_can_be_set_members_and_dict_keys():
    back = decode(encode({Box((1, Point(2, 3))): {Box(Color.RED)}}))
    [(key, [member])] = back.items()
    assert (key, member) == ({"item": (1, (2, 3))}, {"item": 1})
    assert decode(encode(back)) == back
    with pytest.raises(TypeError):
        key["item"] = 0


def test_keys_that_differ_only_by_class_are_both_kept():
    back = decode(encode({Color.RED: "a", Size.SMALL: "b"}))
    assert back == {("Color", 1): "a", ("Size", 1): "b"}
    assert len(decode(encode({Box(1), Bag(1)}))) == 2


def test_a_refusal_gives_the_path():
    with pytest.raises(InvalidValue, match=r"^value\['a'\]\[2\]\.item is of type object"):
        encode({"a": [0, 1, Box(object())]})


@dataclasses.dataclass
class ListWithField(list):
    field: int = 0


@pytest.mark.parametrize("value", [memoryview(b"a"), ListWithField(), 1j, Box, ValueError()])
def test_nothing_is_coerced_to_a_type_it_only_resembles(value):
    for holder in (value, [value], {"a": value}, [value] * 20):
        with pytest.raises(InvalidValue, match=r"plain data.*register_type"):
            encode(holder)


def test_a_subclass_with_an_attribute_that_is_no_field_is_refused():
    class Labelled(Box):
        pass

    box = Labelled(1)
    box.label = "x"
    with pytest.raises(InvalidValue, match="'label', which would be lost"):
        encode(box)


def test_a_foreign_zone_is_stored_only_if_its_offset_is_fixed():
    class Seasonal(tzinfo):
        def utcoffset(self, moment):
            return None if moment is None else timedelta(hours=1)

    parsed = pydantic.TypeAdapter(datetime).validate_python("2024-01-01T00:00:00+02:00")
    assert decode(encode(parsed)).isoformat() == "2024-01-01T00:00:00+02:00"
    with pytest.raises(InvalidValue, match="ZoneInfo"):
        encode(datetime(2024, 1, 1, tzinfo=Seasonal()))


def test_a_cycle_is_named_where_it_closes():
    value = {"a": [1]}
    value["a"].append(value)
    with pytest.raises(InvalidValue, match=r"^value\['a'\]\[1\] refers back"):
        encode(value)


def nest(depth, wrap, value=0):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {"k": v}, Box])
def test_the_depth_limit_is_exact(wrap):
    assert decode(encode(nest(100, wrap)))
    with pytest.raises(InvalidValue, match="max_value_depth"):
        encode(nest(101, wrap))


def test_a_shared_part_counts_at_its_deepest_use():
    shared = nest(60, lambda v: [v])
    with pytest.raises(InvalidValue, match="max_value_depth"):
        encode([shared, nest(60, lambda v: [v], shared)])


def test_a_value_too_deep_for_the_stack_is_refused():
    with pytest.raises(InvalidValue, match="stack"):
        encode(nest(5000, lambda v: [v]), Limits(max_value_depth=10**6))


@quick
@given(ordered_values, st.integers(1, 3))
def test_the_size_limit_is_exact(part, copies):
    value = part if copies == 1 else [Box(part), Color.RED] * copies
    data = encode(value)
    assert encode(value, Limits(max_value_bytes=len(data))) == data
    with pytest.raises(InvalidValue, match="max_value_bytes"):
        encode(value, Limits(max_value_bytes=len(data) - 1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nest(80, lambda v: [v, v]),
        lambda: nest(40, lambda v: Box({"a": v, "b": v})),
        lambda: ["x" * 10**6] * 10**5,
        lambda: [1 << 10**7] * 10**5,
        lambda: [[1.5] * 10**5] * 10**5,
    ],
)
def test_a_small_graph_that_expands_beyond_any_memory_is_refused(build):
    with pytest.raises(InvalidValue, match="max_value_bytes"):
        encode(build())


def test_sets_are_stored_alike_under_any_hash_seed_and_pydantic_stays_unloaded():
    program = (
        "import sys; from aion_actors.model import codec, failures, signatures;"
        "print(codec.encode({*'abcdefgh', frozenset('xyz'), ('t', 1)}).hex(),"
        " 'pydantic' in sys.modules)"
    )
    [output] = {
        subprocess.check_output(
            [sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": seed}, text=True
        )
        for seed in ("1", "2")
    }
    assert output.split()[1] == "False"


def test_encoding_is_reentrant_and_thread_safe():
    @dataclasses.dataclass
    class Nosy:
        n: int

        def __getattribute__(self, name):
            encode(["another", (1, 2)])
            return object.__getattribute__(self, name)

    with ThreadPoolExecutor(4) as pool:
        back = list(pool.map(lambda n: decode(encode([n, Nosy(n)])), range(500)))
    assert back == [[n, {"n": n}] for n in range(500)]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"a": 1, "b": [math.nan]}, {"b": [-math.nan], "a": 1}),
        ({(1, math.nan): 1, Box(2): 2}, {Box(2): 2, (1, math.nan): 1}),
        ({Decimal("1.0"), Decimal("NaN")}, {Decimal("1.00"), Decimal("NaN")}),
        (Box(Color.RED), {"item": 1}),
        (datetime(2024, 1, 1, 1, tzinfo=BERLIN), datetime(2024, 1, 1, tzinfo=UTC)),
    ],
)
def test_equal_values_are_the_same_whatever_their_bytes(a, b):
    assert encode(a) != encode(b)
    assert same_value(encode(a), encode(b))
    assert same_value(encode(b), encode(a))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (1, 1.0),
        (1, True),
        ({1}, {1.0}),
        ({(1,): 0}, {(True,): 0}),
        ([1], (1,)),
        ([1], [1, 2]),
        ({"a": 1}, {"a": 1, "b": 2}),
        (math.nan, "NaN"),
        (Box(1), Bag(1)),
        (
            datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN),
            datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN, fold=1),
        ),
    ],
)
def test_values_that_only_look_alike_differ(a, b):
    assert not same_value(encode(a), encode(b))
    assert not same_value(encode(b), encode(a))
