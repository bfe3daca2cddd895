import contextlib
import re

import pytest
from hypothesis import given, settings, strategies as st

import aion_actors as aion
from aion_actors import events
from aion_actors.history.chunks import EVENT_CLASSES
from aion_actors.history.event_json import event_from_json, event_to_json
from aion_actors.model.calls import pack_call
from aion_actors.model.value_json import dump_json, parse_json
from tests.history.strategies import any_event, events_of_class
from tests.model.strategies import altered, any_json, quick

SCHEDULED = {
    "event": "ActivityScheduled",
    "workflow_id": "order-1",
    "seq": 2,
    "recorded_at": "1970-01-01T00:00:01.000000Z",
    "run_id": "r",
    "turn": 1,
    "ordinal": 1,
    "name": "charge",
    "input": {"args": [5], "kwargs": {"card": "visa"}},
}


def test_an_event_is_given_with_its_values_spelt_out():
    event = events.ActivityScheduled(1, 1, "charge", pack_call([5], {"card": "visa"}))
    event.workflow_id, event.run_id = "order-1", "r"
    event.seq, event.recorded_microseconds = 2, 1_000_000
    assert event_to_json(event) == SCHEDULED
    back = event_from_json(SCHEDULED)
    assert (back, back.workflow_id, back.run_id) == (event, "order-1", "r")


@pytest.mark.parametrize("kind", EVENT_CLASSES.values(), ids=lambda kind: kind.__name__)
@settings(quick, max_examples=5)
@given(st.data())
def test_every_class_of_event_comes_back_exactly(kind, data):
    event = data.draw(events_of_class(kind))
    assert event_from_json(parse_json(dump_json(event_to_json(event)))) == event


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"event": "Nap"}, "no event is named 'Nap'"),
        ({"ordinal": True}, "ActivityScheduled.ordinal must be a whole number, not True"),
        ({"seq": 2**63}, "ActivityScheduled.seq does not fit in 64 bits"),
        ({"recorded_at": "2030-01-01T00:00:00"}, "recorded_at must be a time such as"),
        ({"input": [1]}, "input is refused: a call is"),
        ({"colour": 1}, "has the unknown key 'colour'"),
    ],
)
def test_a_refusal_names_the_field(change, message):
    with pytest.raises(aion.InvalidValue, match=re.escape(message)):
        event_from_json(SCHEDULED | change)


@quick
@given(any_event, st.data())
def test_any_json_is_an_event_or_raises_invalid_value(event, data):
    form = data.draw(altered(event_to_json(event), any_json({"$int", "$str", "args", "kwargs"})))
    with contextlib.suppress(aion.InvalidValue):
        read = event_from_json(form)
        assert event_from_json(event_to_json(read)) == read
