"""Events of every class, with any values in their fields."""

import types
import typing

import attrs
from hypothesis import strategies as st

from aion_actors.history.chunks import EVENT_CLASSES
from aion_actors.model.headers import pack_headers
from tests.model import strategies

_numbers = st.integers(0, 2**63 - 1)
_PLAIN = {int: _numbers, str: strategies.texts, bool: st.booleans(), bytes: st.binary()}
_STORED = {
    "input_data": strategies.stored_calls,
    "failure_data": strategies.stored_failures,
    "snapshot_data": st.just(b"") | strategies.stored_values.map(lambda data: b"\x81\xa1k" + data),
    "headers_data": st.dictionaries(st.sampled_from(["a", "$int", "é"]), st.just("x")).map(
        pack_headers
    ),
}


def _of_type(hint):
    parts = typing.get_args(hint)
    if isinstance(hint, types.UnionType):
        return st.none() | _of_type(parts[0])
    if parts[1:] == (...,):
        return st.lists(_of_type(parts[0]), max_size=2).map(tuple)
    return st.tuples(*map(_of_type, parts)) if parts else _PLAIN[hint]


@st.composite
def events_of_class(draw, kind):
    hints = typing.get_type_hints(kind)
    event = kind(
        *(
            draw(_STORED.get(field.name, strategies.stored_values))
            if field.name.endswith("data")
            else draw(_of_type(hints[field.name]))
            for field in attrs.fields(kind)
            if field.init
        )
    )
    event.seq, event.recorded_microseconds = draw(_numbers), draw(_numbers)
    return event


any_event = st.sampled_from(list(EVENT_CLASSES.values())).flatmap(events_of_class)
