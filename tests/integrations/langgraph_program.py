"""A fake model, and a graph that is killed between its tool calls."""

import warnings

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.prebuilt import create_react_agent

import aion_actors as aion
from aion_actors.integrations.langgraph import durable
from tests.integrations import calls


class Script(BaseChatModel):
    """Answers by how far the conversation has got, and so alike in any process.

    A turn is a text, or a list of tool calls. In a text, {} stands for all the tools' results.
    """

    turns: list

    @property
    def _llm_type(self):
        return "script"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None):
        number = sum(each.type == "ai" for each in messages)
        calls.made.append(f"model {number}")
        if isinstance(turn := self.turns[number], str):
            results = ", ".join(each.text for each in messages if each.type == "tool")
            message = AIMessage(turn.replace("{}", results))
        else:
            asked = [
                {"name": name, "args": arguments, "id": f"{number}-{index}"}
                for index, (name, arguments) in enumerate(turn)
            ]
            message = AIMessage("", tool_calls=asked)
        return ChatResult(generations=[ChatGeneration(message=message)])


def react(turns, tools, **options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return create_react_agent(Script(turns=turns), tools, **options)


@tool
def visit(city: str) -> str:
    """Go there."""
    calls.made.append(city)
    if city == "Lima":
        calls.hold_until_killed()
    return f"saw {city}"


@tool
async def book(seat: str) -> str:
    """Take it."""
    calls.made.append(seat)
    return f"booked {seat}"


def guide(version, *cities):
    turns = [[("book", {"seat": version})], [("visit", {"city": each}) for each in cities], "{}"]
    return durable(react(turns, [visit, book], version=version))


# One has a single task for a turn's tool calls, and the other a `Send` for each.
GUIDES = guide("v1", "Oslo", "Lima", "Rome"), guide("v2", "Kyiv", "Lima", "Pune")


@aion.workflow
async def job(ctx: aion.Context) -> list[str]:
    states = await ctx.gather(*(each.ainvoke({"messages": "go"}) for each in GUIDES))
    return [state["messages"][-1].text for state in states]


def main(folder):
    calls.die(job, folder, after_results=10, held=2)
