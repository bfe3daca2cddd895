from pathlib import Path

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS, events_of
from tests.values.format_1 import review


@pytest.mark.parametrize("id", ["instance", "dict", "dict-with-attrs"])
def test_values_of_format_1_are_read_as_they_were(open_engine, id):
    engine = open_engine(review)
    engine.import_histories(Path(__file__).with_name("format_1.jsonl"))
    run = engine.get(id)
    (seen_then,) = events_of(run, aion.events.ActivityScheduled)[-1].args
    run.signal("go")
    assert run.result(PATIENCE_SECONDS) == seen_then
    assert seen_then.startswith("[Order(count=2,")
