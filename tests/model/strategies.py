"""What the property tests of values, events and their JSON forms generate."""

import dataclasses
import enum
import struct
from datetime import UTC, timedelta, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pydantic
from hypothesis import HealthCheck, settings, strategies as st

import aion_actors as aion
from aion_actors.model.calls import pack_call
from aion_actors.model.codec import encode
from aion_actors.model.failures import encode_failure

quick = settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
BERLIN = ZoneInfo("Europe/Berlin")


@dataclasses.dataclass(frozen=True)
class Box:
    item: Any


class Point(NamedTuple):
    x: int
    y: int


class Color(enum.Enum):
    RED = 1


class Patch(pydantic.BaseModel):
    a: int = 0


class Refused(aion.Failure):
    def __init__(self, detail):
        super().__init__("refused")
        self.detail = detail


_ALMOST_A_DAY = timedelta(days=1, microseconds=-1)
_offsets = st.timedeltas(-_ALMOST_A_DAY, _ALMOST_A_DAY)
texts = st.text(st.characters(exclude_categories=()) | st.sampled_from("$\ud83d\ude00\n\u2028"))
zones = (
    st.sampled_from([None, UTC, BERLIN, timezone(timedelta(minutes=-90), "X")])
    | st.builds(timezone, _offsets)
    | st.builds(timezone, _offsets, texts)
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    texts,
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.times(timezones=zones),
    st.datetimes(timezones=zones),
    st.timedeltas(),
    st.builds(Path, texts),
    st.builds(PurePosixPath, texts),
    st.builds(PureWindowsPath, texts),
)
keys = st.recursive(leaves, lambda inner: st.tuples(inner, inner), max_leaves=3)
ordered_values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)

_members = keys | st.builds(Box, keys) | st.sampled_from([Color.RED, Point(1, 2)])
values = st.recursive(
    _members
    | st.binary(min_size=8, max_size=8).map(lambda bits: struct.unpack("d", bits)[0])
    | st.builds(Patch)
    | st.sets(_members, max_size=4)
    | st.frozensets(_members, max_size=4),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.builds(Box, inner)
        | st.dictionaries(texts, inner, max_size=4)
        | st.dictionaries(_members, inner, max_size=4)
    ),
    max_leaves=6,
)
stored_values = values.map(encode)
stored_calls = st.builds(
    pack_call, st.lists(values, max_size=2), st.dictionaries(st.text(), leaves, max_size=2)
)
stored_failures = st.builds(Refused, values | st.builds(Refused, leaves)).map(encode_failure)


@st.composite
def damaged(draw, stored):
    """Bytes that `stored` gives, with a few of them changed, dropped or added."""
    data = bytearray(draw(stored))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


def any_json(words):
    """Parsed JSON, in which `words` are likely as keys and as text."""
    text = st.sampled_from(sorted(words)) | st.text(max_size=4)
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | text,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
        max_leaves=8,
    )


@st.composite
def altered(draw, form, replacements):
    """Parsed JSON like `form`, with one part replaced or left out."""
    if not isinstance(form, dict | list) or not form or not draw(st.integers(0, 7)):
        return draw(replacements)
    copy = form.copy()
    key = draw(st.sampled_from(list(form) if isinstance(form, dict) else range(len(form))))
    if draw(st.integers(0, 7)):
        copy[key] = draw(altered(form[key], replacements))
    else:
        del copy[key]
    return copy
