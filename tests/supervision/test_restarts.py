import pytest
import tenacity

import aion_actors as aion
from tests.runtime.actors import idle
from tests.supervision.stage import Lingerer, Worker, function
from tests.supervision.workflow_stages import worker

every_supervisor = pytest.mark.parametrize("stage", ["servers", "runs", "durable"], indirect=True)


@pytest.mark.parametrize(
    ("stage", "start"),
    [("servers", Worker), ("servers", function), ("runs", worker), ("durable", worker)],
    indirect=["stage"],
)
@pytest.mark.parametrize(
    ("restart", "reason", "restarted"),
    [
        ("permanent", "normal", True),
        ("permanent", "shutdown", True),
        ("transient", "boom", True),
        ("transient", "normal", False),
        ("transient", "shutdown", False),
        ("transient", ("shutdown", "done"), False),
        ("temporary", "boom", False),
    ],
)
def test_the_restart_type_and_the_reason_decide(stage, start, restart, reason, restarted):
    tree = stage.supervise(stage.child("a", start, restart=restart))
    assert stage.end("a", reason) == ("-a +a" if restarted else "-a")
    down = {} if restart == "temporary" else {"a": None}
    assert tree.children() == (stage.pids if restarted else down)


@pytest.mark.parametrize(
    ("strategy", "events"),
    [
        ("one_for_one", "-b +b"),
        ("one_for_all", "-b -d -c -a +a +b +c +d"),
        ("rest_for_one", "-b -d -c +b +c +d"),
    ],
)
@every_supervisor
def test_a_group_stops_in_reverse_and_starts_in_order(stage, strategy, events):
    tree = stage.supervise(*"abcd", strategy=strategy)
    assert stage.end("b") == events
    assert tree.children() == stage.pids


@every_supervisor
def test_an_exit_that_needs_no_restart_is_not_counted_and_spares_the_siblings(stage):
    done, lost = stage.child("b", restart="transient"), stage.child("c", restart="temporary")
    tree = stage.supervise("a", done, lost, strategy="one_for_all", max_restarts=0)
    assert stage.end("b", "normal") == "-b"
    assert stage.end("c") == "-c"
    assert tree.children() == {"a": stage.pids["a"], "b": None}


@every_supervisor
def test_a_group_restart_counts_once_drops_the_temporary_and_revives_the_finished(stage):
    done, lost = stage.child("b", restart="transient"), stage.child("c", restart="temporary")
    tree = stage.supervise("a", done, lost, "d", strategy="one_for_all", max_restarts=1)
    stage.end("b", "normal")
    assert stage.end("a") == "-a -d -c +a +b +d"
    assert list(tree.children()) == ["a", "b", "d"]


def test_siblings_that_die_together_cost_one_group_restart(stage, runtime):
    async def kill_both(ctx):
        ctx.exit(stage.pids["a"], "kill")
        ctx.exit(stage.pids["b"], "kill")

    tree = stage.supervise(*"ab", strategy="one_for_all", max_restarts=1)
    runtime.spawn(kill_both)
    assert stage.events() == "+a +b"
    assert tree.children() == stage.pids


@every_supervisor
def test_one_restart_too_many_stops_the_children_and_the_supervisor(stage, caplog):
    tree = stage.supervise(*"abc", max_restarts=2)
    assert [stage.end(id) for id in "acb"] == ["-a +a", "-c +c", "-b -c -a"]
    assert stage.exit_reason(tree) == "shutdown"
    assert "gives up: more than 2 restart(s) within 5 s. Child 'b' exited: " in caplog.text
    assert "boom" in caplog.text.partition("gives up")[2]


@pytest.mark.parametrize(("seconds", "events"), [(5, "-a"), (5.001, "-a +a")])
@every_supervisor
def test_a_restart_counts_until_its_period_is_over(stage, seconds, events):
    stage.supervise("a")
    stage.end("a")
    stage.advance(seconds)
    assert stage.end("a") == events


@pytest.mark.parametrize(("failures", "events"), [(2, "-b !b !b +b"), (3, "-b !b !b !b -a")])
def test_each_try_at_a_failed_restart_counts(stage, failures, events):
    stage.supervise(*"ab", max_restarts=3)
    stage.failures["b"] = failures
    assert stage.end("b") == events


@pytest.mark.parametrize(
    ("strategy", "events"),
    [("one_for_all", "-a -c -b +a !b -a +a +b +c"), ("rest_for_one", "-a -c -b +a !b +b +c")],
)
def test_a_failed_restart_is_tried_again_with_the_group_of_the_child_that_failed(
    stage, strategy, events
):
    stage.supervise(*"abc", strategy=strategy, max_restarts=2)
    stage.failures["b"] = 1
    assert stage.end("a") == events


@pytest.mark.parametrize("cause", ["init", "name"])
def test_calls_and_a_stop_get_in_between_failed_restarts(stage, runtime, cause, caplog):
    async def usurp(ctx):
        ctx.exit("b", "kill")
        if cause == "name":
            ctx.spawn(idle, name="b")

    caplog.set_level("CRITICAL", "aion_actors")
    tree = stage.supervise("a", stage.child("b", name="b"), max_restarts=10**9)
    stage.failures["b"] = 10**9
    runtime.join(runtime.spawn(usurp))
    assert tree.children() == {"a": stage.pids["a"], "b": None}
    tree.stop(30)
    assert stage.events().endswith("-a")


def test_a_stop_that_comes_while_a_group_is_stopping_starts_nothing(stage, runtime):
    tree = stage.supervise(
        stage.child("a", function), stage.child("b", Lingerer), strategy="one_for_all"
    )
    assert stage.end("a") == "-a"
    runtime.exit(tree.pid, "shutdown")
    assert stage.advance(3) == "-b"
    assert runtime.processes() == []


def test_a_live_childs_exit_signal_is_not_taken_for_its_end(stage, runtime):
    async def signals(ctx):
        ctx.exit(await ctx.receive(), "boom")
        await idle(ctx)

    tree = stage.supervise(aion.Child("a", signals))
    before = tree.children()
    runtime.send(before["a"], tree.pid)
    stage.events()
    assert tree.children() == before


@pytest.mark.parametrize(
    ("options", "delays"),
    [
        ({"backoff": 1, "max_backoff": 5}, [1, 2, 4, 5, 5]),
        ({"backoff": tenacity.wait_incrementing(3, 20)}, [3, 23, 43]),
    ],
)
@every_supervisor
def test_a_restart_waits_for_its_backoff(stage, options, delays):
    tree = stage.supervise("a", max_restarts=9, **options)
    for delay in delays:
        assert stage.end("a") == "-a"
        assert stage.advance(delay - 0.01) == ""
        assert tree.children() == {"a": None}
        assert stage.advance(0.01) == "+a"


@every_supervisor
def test_backoff_is_each_childs_own_and_starts_over_after_a_healthy_run(stage):
    stage.supervise(*"ab", max_restarts=9, backoff=1)
    assert [stage.end("a"), stage.advance(1)] == ["-a", "+a"]
    assert [stage.end("a"), stage.end("b")] == ["-a", "-b"]
    assert [stage.advance(1), stage.advance(1)] == ["+b", "+a"]
    stage.advance(6)
    assert [stage.end("a"), stage.advance(1)] == ["-a", "+a"]


def test_failed_restarts_back_off_too(stage):
    stage.supervise("a", max_restarts=9, backoff=1)
    stage.failures["a"] = 1
    stage.end("a")
    assert [stage.advance(1) for _ in range(3)] == ["!a", "", "+a"]


@every_supervisor
def test_a_wider_restart_takes_over_one_that_is_backing_off(stage):
    stage.supervise(*"abc", strategy="rest_for_one", max_restarts=9, backoff=2)
    assert [stage.end("b"), stage.advance(1), stage.end("a")] == ["-b -c", "", "-a"]
    assert [stage.advance(1), stage.advance(1)] == ["", "+a +b +c"]


@every_supervisor
def test_a_stop_does_not_wait_for_a_backoff(stage):
    tree = stage.supervise(*"ab", backoff=9)
    stage.end("b")
    tree.stop(30)
    assert stage.advance(9) == "-a"


def test_a_child_with_its_own_budget_is_given_up_alone(stage):
    given_up = []
    tree = stage.supervise(*"ab", on_give_up=lambda *report: given_up.append(report))
    assert [stage.end("a"), stage.end("b"), stage.end("a", "last")] == ["-a +a", "-b +b", "-a"]
    assert given_up == [("a", "last")]
    assert tree.children() == {"a": None, "b": stage.pids["b"]}
    tree.restart_child("a")
    assert stage.end("a") == "+a -a +a"


def test_a_group_starts_without_a_child_that_is_given_up(stage):
    given_up = {}
    stage.supervise(*"abc", strategy="rest_for_one", on_give_up=given_up.__setitem__)
    stage.failures["b"] = 9
    assert stage.end("a") == "-a -c -b +a !b !b +c"
    assert isinstance(given_up["b"], ValueError)


def test_an_error_in_on_give_up_is_logged_and_harms_nobody(stage, caplog):
    tree = stage.supervise(*"ab", max_restarts=0, on_give_up=lambda id, reason: 1 / 0)
    assert stage.end("a") == "-a"
    assert tree.children() == {"a": None, "b": stage.pids["b"]}
    assert "on_give_up failed for child 'a'" in caplog.text


def significant(stage, ids):
    return [stage.child(id, restart="transient", significant=True) for id in ids]


@every_supervisor
def test_any_significant_child_that_ends_for_good_ends_the_tree(stage):
    tree = stage.supervise("a", *significant(stage, "bc"), auto_shutdown="any_significant")
    assert stage.end("b") == "-b +b"
    assert stage.end("b", "normal") == "-b -c -a"
    assert stage.exit_reason(tree) == "shutdown"


@every_supervisor
def test_the_last_significant_child_ends_the_tree_even_if_it_was_backing_off(stage):
    stage.supervise("a", *significant(stage, "bc"), auto_shutdown="all_significant", backoff=1)
    assert [stage.end("b"), stage.end("c", "normal"), stage.advance(1)] == ["-b", "-c", "+b"]
    assert stage.end("b", "normal") == "-b -a"


def test_terminating_a_significant_child_does_not_end_the_tree(stage):
    tree = stage.supervise(*significant(stage, "a"), auto_shutdown="any_significant")
    tree.terminate_child("a")
    assert tree.children() == {"a": None}


def test_a_significant_child_that_is_given_up_has_ended_for_good(stage):
    given_up = {}
    options = {"auto_shutdown": "all_significant", "max_restarts": 0}
    stage.supervise("a", *significant(stage, "bc"), on_give_up=given_up.__setitem__, **options)
    assert [stage.end("b"), stage.end("c")] == ["-b", "-c -a"]
    assert list(given_up) == ["b", "c"]
