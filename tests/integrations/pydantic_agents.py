"""A fake model, and a program whose agent kills the process: ``python -m ... FOLDER``."""

import os
import signal
import sys
from pathlib import Path

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import aion_actors as aion
from aion_actors import events
from aion_actors.integrations.pydantic_ai import AionDurability
from tests.support import wait_for_event


def turn_of(messages):
    return sum(isinstance(each, ModelResponse) for each in messages)


def scripted(*turns, asked=lambda turn: None):
    """Makes each turn's calls, given as (tool, arguments). Then repeats the last results."""

    async def respond(messages, info):
        asked(turn := turn_of(messages))
        if turn < len(turns):
            return ModelResponse([ToolCallPart(*call) for call in turns[turn]])
        return ModelResponse([TextPart(" ".join(str(each.content) for each in messages[-1].parts))])

    return FunctionModel(respond)


def workflow_of(agent, **arguments):
    @aion.workflow
    async def converse(ctx: aion.Context):
        return (await agent.run("go", **arguments)).output

    return converse


def mortal(folder, dies):
    """A workflow whose tool `fatal` ends the process, once the tools beside it are recorded."""

    def note(call):
        with (folder / "calls").open("a") as file:
            print(call, file=file)

    def work(label: str) -> str:
        note(label)
        return label.upper()

    def fatal() -> str:
        note("fatal")
        if dies:
            # Two of the model's replies, and three results of `work`.
            wait_for_event(engine.get("mortal"), events.ActivityCompleted, 5)
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    model = scripted(
        [("work", {"label": "first"})],
        [("work", {"label": "left"}), ("fatal", {}), ("work", {"label": "right"})],
        asked=lambda turn: note(f"model-{turn}"),
    )
    return workflow_of(Agent(model, tools=[work, fatal], capabilities=[AionDurability()]))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    engine = aion.Engine(folder / "test.aion", [mortal(folder, dies=True)])
    engine.start("converse", id="mortal").result()
