"""A fake model, and an agent that is killed between its tool calls."""

import dataclasses

from agents import Agent, RunContextWrapper, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import aion_actors as aion
from aion_actors.integrations.openai_agents import AionRunner
from tests.integrations import calls


class Script(ScriptedModel):
    """Answers by how far the conversation has got, and so alike in any process.

    A turn is a text, or a list of tool calls. In a text, {} stands for all the tools' results.
    """

    def __init__(self, *turns, name="model"):
        super().__init__([ModelStep.respond(self.answer)] * 100)
        self.turns, self.name = turns, name

    def answer(self, call):
        results = [each for each in call.input if each.get("type") == "function_call_output"]
        own = [each["call_id"].split("-") for each in results]
        number = len({turn for name, turn, _ in own if name == self.name})
        calls.made.append(f"{self.name} {number}")
        if isinstance(turn := self.turns[number], str):
            text = turn.replace("{}", ", ".join(each["output"] for each in results))
            return [assistant_message(text)]
        return [
            function_call(tool, arguments, call_id=f"{self.name}-{number}-{index}")
            for index, (tool, arguments) in enumerate(turn)
        ]


@dataclasses.dataclass
class Trip:
    seat: str = ""
    visited: set[str] = dataclasses.field(default_factory=set)


@function_tool
def visit(context: RunContextWrapper[Trip], city: str) -> str:
    calls.made.append(city)
    if city == "Lima":
        calls.hold_until_killed()
    context.context.visited.add(city)
    return f"saw {city}"


@function_tool
async def book(context: RunContextWrapper[Trip], seat: str) -> str:
    calls.made.append(seat)
    context.context.seat = seat
    return f"booked {seat}"


@aion.workflow
async def job(ctx: aion.Context) -> list:
    visits = [("visit", {"city": city}) for city in ("Oslo", "Lima", "Rome", "Kyiv")]
    model = Script([("book", {"seat": "4A"})], visits, "{}")
    trip = Trip()
    agent = Agent(name="guide", model=model, tools=[visit, book])
    result = await AionRunner().run(agent, "go", context=trip)
    return [result.final_output, trip.seat, sorted(trip.visited)]


def main(folder):
    calls.die(job, folder, after_results=6)
