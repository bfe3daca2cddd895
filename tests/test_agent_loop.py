"""The agent loop example."""

import subprocess
import sys

import pytest

from aion_actors import events
from examples import agent_loop
from examples.agent_loop import Agent, ToolCall, providing, scripted_model
from tests.engine.helpers import failure_of
from tests.support import PATIENCE_SECONDS, events_of, wait_for

TASK = "Help with order 17"


def pending(run):
    return wait_for(lambda: run.query(Agent.pending))


@pytest.mark.parametrize(
    ("answer", "outcome"), [("y", "order 17 is refunded"), ("n", "refund was not approved")]
)
def test_the_program_asks_before_it_refunds(answer, outcome):
    command = [sys.executable, "-W", "error", agent_loop.__file__]
    output = subprocess.check_output(command, input=answer, text=True, timeout=PATIENCE_SECONDS)
    assert output == f"Allow refund(17)? [y/n] Done: {outcome}.\n"


@pytest.mark.parametrize("hibernate_after", [0, 60])
def test_a_restart_during_approval_asks_the_model_nothing_twice(open_engine, hibernate_after):
    asked = []

    def model(messages):
        asked.append(len(messages))
        return scripted_model(messages)

    options = {"lifespan": providing(model), "hibernate_after": hibernate_after}
    call = pending(open_engine(Agent, **options).start(Agent, TASK, id="one"))
    run = open_engine(Agent, **options).get("one")
    with pytest.raises(agent_loop.NotPending):
        run.update(Agent.decide, ToolCall("refund", "18"), True)
    run.update(Agent.decide, call, True)
    assert (run.result(), asked) == ("Done: order 17 is refunded.", [1, 3, 5])


def test_a_call_that_nobody_approves_is_not_made(open_engine, clock):
    run = open_engine(Agent, lifespan=providing(scripted_model), clock=clock).start(Agent, TASK)
    pending(run)
    clock.advance("3d")
    assert run.result() == "Done: refund was not approved."
    assert "refund" not in [step.name for step in events_of(run, events.ActivityScheduled)]


def test_a_model_that_never_answers_runs_out_of_turns(open_engine):
    engine = open_engine(Agent, lifespan=providing(lambda _: ToolCall("invented", "")))
    assert isinstance(failure_of(engine.start(Agent, TASK)), agent_loop.OutOfTurns)
