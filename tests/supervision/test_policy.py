import pytest
import tenacity

import aion_actors as aion
from aion_actors.supervision.policy import Action, decide, delay_seconds
from tests.runtime.actors import idle

KEEP, FORGET, RESTART = Action.KEEP, Action.FORGET, Action.RESTART
GIVE_UP, FINISH = Action.GIVE_UP, Action.FINISH


def decision(restart="permanent", reason="boom", recent=0, significant=False, spec=None, **facts):
    child = aion.Child("b", idle, restart=restart, significant=significant)
    return decide(spec or aion.Supervisor(), child, reason, "b", "abc", recent, **facts)


class Incomparable:
    def __eq__(self, other):
        raise TypeError("like an array, it has no plain equality")

    __hash__ = None


@pytest.mark.parametrize(
    ("reason", "transient"),
    [
        ("normal", KEEP),
        ("shutdown", KEEP),
        (("shutdown", 1), KEEP),
        (("shutdown",), RESTART),
        (("shutdown", 1, 2), RESTART),
        (("normal", 1), RESTART),
        (["shutdown", 1], RESTART),
        ((), RESTART),
        ("killed", RESTART),
        (None, RESTART),
        (ValueError("normal"), RESTART),
        (Incomparable(), RESTART),
        ((Incomparable(), 1), RESTART),
    ],
)
def test_the_reason_matters_only_for_a_transient_child(reason, transient):
    assert decision("permanent", reason).action is RESTART
    assert decision("transient", reason).action is transient
    assert decision("temporary", reason).action is FORGET


@pytest.mark.parametrize(
    ("strategy", "group"),
    [("one_for_one", "b"), ("dynamic", "b"), ("rest_for_one", "bc"), ("one_for_all", "abc")],
)
def test_the_strategy_picks_the_group(strategy, group):
    assert decision(spec=aion.Supervisor(strategy=strategy)) == (RESTART, tuple(group))


@pytest.mark.parametrize(
    ("options", "case", "action"),
    [
        ({"max_restarts": 0}, {}, GIVE_UP),
        ({"max_restarts": 3}, {"recent": 2}, RESTART),
        ({"max_restarts": 3}, {"recent": 3}, GIVE_UP),
        ({}, {"recent": 9, "reason": "normal"}, KEEP),
        ({}, {"recent": 9, "restart": "temporary"}, FORGET),
        ({}, {"reason": "normal", "failed_to_start": True}, RESTART),
        ({}, {"reason": "normal", "failed_to_start": True, "recent": 1}, GIVE_UP),
        ({"strategy": "dynamic"}, {"reason": "normal"}, FORGET),
    ],
)
def test_the_budget_applies_only_where_a_restart_is_needed(options, case, action):
    case = {"restart": "transient", **case}
    assert decision(spec=aion.Supervisor(**options), **case).action is action


@pytest.mark.parametrize(
    ("auto_shutdown", "restart", "reason", "others", "action"),
    [
        ("any_significant", "transient", "normal", True, FINISH),
        ("any_significant", "transient", "boom", False, RESTART),
        ("any_significant", "temporary", "boom", True, FINISH),
        ("all_significant", "transient", "normal", True, KEEP),
        ("all_significant", "temporary", "normal", True, FORGET),
        ("all_significant", "transient", "normal", False, FINISH),
    ],
)
def test_a_significant_child_can_finish_its_supervisor(
    auto_shutdown, restart, reason, others, action
):
    spec = aion.Supervisor(auto_shutdown=auto_shutdown)
    got = decision(restart, reason, significant=True, spec=spec, other_significant=others)
    assert got.action is action


@pytest.mark.parametrize(
    ("options", "delays"),
    [
        ({}, [0, 0, 0, 0]),
        ({"backoff": 0}, [0, 0, 0, 0]),
        ({"backoff": "500ms"}, [0.5, 1, 2, 30]),
        ({"backoff": 2, "max_backoff": 5}, [2, 4, 5, 5]),
        ({"backoff": 60}, [60, 60, 60, 60]),
        ({"backoff": tenacity.wait_fixed(-1)}, [0, 0, 0, 0]),
        ({"backoff": tenacity.wait_exponential()}, [1, 2, 4, 86_400]),
    ],
)
def test_delays_stay_within_bounds_however_many_crashes(options, delays):
    wait = aion.Supervisor(**options).wait_strategy()
    assert [delay_seconds(wait, crashes) for crashes in (1, 2, 3, 100_000)] == delays
