"""An activity's timeout that the workflow works out from a deadline."""

import pytest

import aion_actors as aion
from tests.engine.helpers import failure_of, running


def test_a_timeout_that_has_already_passed_ends_the_attempt_at_once(open_engine, gate):
    late = aion.activity(gate.wait).options(timeout=-5)
    assert failure_of(open_engine(running(late)).start("single")).type == "TimeoutError"


def test_a_negative_timeout_is_refused_at_definition():
    with pytest.raises(aion.InvalidValue, match="cannot be negative"):
        aion.activity(print, timeout=-1)
