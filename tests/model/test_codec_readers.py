"""Whatever reads stored bytes gives back what was written, and only our own errors otherwise."""

import contextlib
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

import attrs
import pytest
from hypothesis import given, settings, strategies as st

import aion_actors as aion
from aion_actors.history.chunks import events_of, new_packer, rows_of
from aion_actors.model.calls import pack_call, unpack_call
from aion_actors.model.codec import decode, encode, same_value
from aion_actors.model.differences import call_mismatch
from aion_actors.model.failures import decode_failure, describe_failure, encode_failure
from aion_actors.model.shapes import reader
from aion_actors.model.signatures import Signature
from aion_actors.stores.contract import Chunk
from tests.history.strategies import any_event
from tests.model import strategies
from tests.model.strategies import Box, Color, Patch, Point, Refused, damaged, ordered_values, quick


@attrs.frozen
class Order:
    lines: dict[str, tuple[int, Decimal]]
    color: Color | None
    at: datetime
    corner: Point


ANNOTATIONS = [
    Any,
    float,
    Order,
    Patch,
    list[Color | Point | str],
    tuple[int, ...],
    dict[Point, frozenset[Color]],
    set[Box],
    Literal["a", 1],
]
points = st.builds(Point, st.integers(), st.integers())
orders = st.builds(
    Order,
    st.dictionaries(strategies.texts, st.tuples(st.integers(), st.decimals(allow_nan=False))),
    st.sampled_from([None, Color.RED]),
    st.datetimes(timezones=strategies.zones),
    points,
)
suspect_values = (
    st.binary(max_size=40)
    | strategies.stored_values
    | damaged(strategies.stored_values | orders.map(encode))
)


def ship(order: Order, *corners: Point, note: str = "", **rest: Color): ...


@settings(quick, max_examples=40)
@given(orders)
def test_a_record_is_rebuilt_exactly_from_its_annotation(order):
    assert repr(reader(Order)(encode(order))) == repr(order)


@quick
@given(suspect_values)
def test_any_bytes_are_read_as_any_annotation_or_raise_invalid_value(data):
    for annotation in ANNOTATIONS:
        with contextlib.suppress(aion.InvalidValue):
            reader(annotation)(data)


@quick
@given(suspect_values, suspect_values)
def test_any_bytes_are_compared_or_raise_invalid_value(one, other):
    with contextlib.suppress(aion.InvalidValue):
        assert same_value(one, other) == same_value(other, one)


@settings(quick, max_examples=40)
@given(st.lists(ordered_values, max_size=3), st.dictionaries(st.text(), ordered_values, max_size=2))
def test_a_call_comes_back_exactly(args, kwargs):
    assert repr(unpack_call(pack_call(args, kwargs))) == repr((tuple(args), kwargs))


@settings(quick, max_examples=40)
@given(orders, st.lists(points, max_size=2))
def test_a_call_is_rebuilt_from_its_signature(order, corners):
    signature, kwargs = Signature(ship, "ship"), {"note": "n", "paint": Color.RED}
    back = signature.unpack(signature.pack([order, *corners], kwargs))
    assert repr(back) == repr(([order, *corners], kwargs))


@quick
@given(suspect_values | strategies.stored_calls | damaged(strategies.stored_calls))
def test_any_bytes_are_a_call_or_raise_invalid_value(data):
    with contextlib.suppress(aion.InvalidValue):
        unpack_call(data)
    with contextlib.suppress(aion.InvalidValue):
        Signature(ship, "ship").unpack(data)
    with contextlib.suppress(aion.InvalidValue):
        call_mismatch(pack_call(["a"], {"b": 1}), data)


@quick
@given(ordered_values)
def test_a_failure_comes_back_as_its_class_with_its_attributes(detail):
    back = decode_failure(encode_failure(Refused(detail)), strict=True)
    assert (type(back), str(back), repr(back.detail)) == (Refused, "refused", repr(detail))


@pytest.mark.parametrize("strict", [True, False])
@quick
@given(st.binary(max_size=40) | damaged(strategies.stored_failures))
def test_any_bytes_are_a_failure_or_raise_invalid_value(strict, data):
    with contextlib.suppress(aion.InvalidValue):
        assert isinstance(decode_failure(data, strict=strict), BaseException)
        assert isinstance(describe_failure(data), str)


def chunk_of(events):
    return new_packer()(rows_of(events))


@settings(quick, max_examples=60)
@given(st.lists(any_event, min_size=1, max_size=3))
def test_a_chunk_of_events_comes_back_exactly(events):
    for seq, event in enumerate(events, 1):
        event.seq = seq
    assert events_of(Chunk(len(events), chunk_of(events))) == events


@quick
@given(st.binary(max_size=40) | damaged(st.lists(any_event, max_size=2).map(chunk_of)))
def test_any_bytes_are_a_chunk_or_are_reported_as_damage(data):
    with contextlib.suppress(aion.StoreDamaged):
        events_of(Chunk(9, data))


@quick
@given(strategies.stored_values)
def test_what_is_read_without_its_classes_can_be_stored_again(data):
    plain = decode(data)
    assert same_value(encode(decode(encode(plain))), encode(plain))
