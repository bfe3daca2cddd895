import datetime
import math

import pytest

import aion_actors as aion
from tests.runtime.actors import idle

CHILD = aion.Child("a", idle)


def test_the_defaults_are_otps():
    spec = aion.Supervisor()
    assert (spec.strategy, spec.max_restarts, spec.within) == ("one_for_one", 1, 5)
    assert (CHILD.restart, CHILD.shutdown_seconds()) == ("permanent", 5)
    assert aion.Child("a", spec).shutdown_seconds() == math.inf


@pytest.mark.parametrize(
    ("shutdown", "seconds"),
    [
        (0, 0),
        ("2m", 120),
        (datetime.timedelta(seconds=3), 3),
        ("infinity", math.inf),
        (math.inf, math.inf),
        ("brutal_kill", None),
    ],
)
def test_a_shutdown_is_a_duration_or_a_word(shutdown, seconds):
    assert aion.Child("a", idle, shutdown=shutdown).shutdown_seconds() == seconds


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"id": ""}, "id"),
        ({"id": 1}, "id"),
        ({"start": print}, "async function"),
        ({"start": dict}, "async function"),
        ({"start": aion.Server()}, "Server class"),
        ({"start": aion.Supervisor(), "args": (1,)}, "takes no args"),
        ({"args": "in/"}, "args"),
        ({"restart": "always"}, "restart"),
        ({"restart": ["permanent"]}, "restart"),
        ({"shutdown": "brutal"}, "brutal_kill"),
        ({"shutdown": -1}, "shutdown"),
        ({"shutdown": math.nan}, "shutdown"),
        ({"shutdown": True}, "shutdown"),
        ({"name": ""}, "name"),
        ({"capacity": 0}, "capacity"),
        ({"capacity": 1.5}, "capacity"),
        ({"significant": True}, "permanent"),
        ({"significant": "no", "restart": "transient"}, "significant"),
    ],
)
def test_a_bad_child_is_refused(options, complaint):
    with pytest.raises(aion.InvalidValue, match=complaint):
        aion.Child(**{"id": "a", "start": idle, **options})


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"children": CHILD}, "list of aion.Child"),
        ({"children": [idle]}, "aion.Child"),
        ({"children": [CHILD, CHILD]}, "two children"),
        ({"children": [CHILD], "strategy": "dynamic"}, "starts empty"),
        ({"children": [aion.Child("a", idle, (), "transient", significant=True)]}, "auto_shutdown"),
        ({"strategy": "simple_one_for_one"}, "strategy"),
        ({"max_restarts": -1}, "max_restarts"),
        ({"max_restarts": True}, "max_restarts"),
        ({"within": 0}, "within"),
        ({"within": None}, "within"),
        ({"backoff": "soon"}, "backoff"),
        ({"backoff": -1}, "backoff"),
        ({"max_backoff": None}, "max_backoff"),
        ({"auto_shutdown": True}, "auto_shutdown"),
        ({"on_give_up": "log"}, "plain function"),
        ({"on_give_up": idle}, "plain function"),
    ],
)
def test_a_bad_supervisor_is_refused(options, complaint):
    with pytest.raises(aion.InvalidValue, match=complaint):
        aion.Supervisor(**options)
