"""Running one node of a LangGraph graph inside a step.

The node becomes the only node of a graph of its own. So `interrupt`, stream writers, retry policies
and the graphs that it calls work as ever, and touch nothing that belongs to the workflow.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypedDict

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeError, ParentCommand
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Interrupt

from aion_actors.integrations.agent_steps import Settings
from aion_actors.integrations.snapshots import Snapshot
from aion_actors.model.record_classes import layout_of
from aion_actors.workflow.state_watch import holds_state

Call = Callable[[Any, RunnableConfig], Awaitable[Any]]


@dataclasses.dataclass
class Outcome:
    """What history keeps of a node's run."""

    output: Any = None
    custom: list[Any] = dataclasses.field(default_factory=list)
    """What it has given to its stream writer."""
    interrupts: dict[str, Interrupt[Any]] = dataclasses.field(default_factory=dict)
    """What it waits for, by the id that `checkpoints` has for each."""
    checkpoints: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The tables of its saver, if it waits."""


class _Nothing(TypedDict):
    pass


@dataclasses.dataclass(frozen=True)
class NodeRun:
    """How to run a node. `serde` is that of the graph's checkpointer, if it has one."""

    name: str
    runnable: Runnable[Any, Any]
    callbacks: tuple[Any, ...]
    serde: Any
    retry_policy: Any = None
    timeout: Any = None
    is_quiet: bool = False

    async def __call__(
        self,
        state: Any,
        config: RunnableConfig,
        runtime: Runtime[Any],
        settings: Settings,
        earlier: Outcome | None,
        answers: dict[str, Any],
    ) -> Outcome:
        outcome = Outcome()

        async def node(_: _Nothing, config: RunnableConfig) -> None:
            try:
                outcome.output = await self.runnable.ainvoke(
                    Snapshot(state, _is_state).value, config
                )
            except ParentCommand as jump:
                command = jump.args[0]
                is_for_parent = command.graph == Command.PARENT
                outcome.output = (
                    command if is_for_parent else dataclasses.replace(command, graph=None)
                )

        saver = None if self.serde is None else InMemorySaver(serde=self.serde)
        for name, table in earlier.checkpoints.items() if earlier else ():
            _fill(getattr(saver, name), table)
        builder: Any = StateGraph(_Nothing)
        builder.add_node(self.name, node, retry_policy=self.retry_policy, timeout=self.timeout)
        graph = builder.add_edge(START, self.name).compile(saver, store=runtime.store)
        is_streamed = settings.stream is not None and not self.is_quiet
        async for path, mode, chunk in graph.astream(
            Command(resume=answers) if answers else {},
            self._config(config),
            context=runtime.context,
            stream_mode=["updates", "custom", *["messages"] * is_streamed],
            subgraphs=True,
            durability=None if saver is None else "exit",
        ):
            if mode == "custom":
                outcome.custom.append(chunk)
            elif mode == "messages" and isinstance(chunk[0], AIMessage):
                settings.write(str(chunk[0].text))
            elif mode == "updates" and not path:
                outcome.interrupts |= {each.id: each for each in chunk.get("__interrupt__", ())}
        if outcome.interrupts and saver is not None:
            tables = vars(saver).items()
            outcome.checkpoints = {name: each for name, each in tables if isinstance(each, dict)}
        return outcome

    def _config(self, config: RunnableConfig) -> RunnableConfig:
        """The user's part of the outer graph's config. The rest leads to the workflow's objects."""
        own = {
            key: value
            for key, value in config["configurable"].items()
            if isinstance(value, NodeError) or not key.startswith(("__", "checkpoint_"))
        }
        kept: RunnableConfig = {
            "configurable": {"thread_id": "step", **own},
            "metadata": dict(config.get("metadata", {})),
            "tags": [tag for tag in config.get("tags", ()) if not tag.startswith("seq:step:")],
        }
        if "recursion_limit" in config:
            kept["recursion_limit"] = config["recursion_limit"]
        return merge_configs(kept, *(RunnableConfig(callbacks=each) for each in self.callbacks))


def _is_state(value: object) -> bool:
    """Unlike a context, a state is all data, with the library's messages."""
    cls: Any = type(value)
    return (
        isinstance(value, dict | list | set | deque) or bool(layout_of(cls)) or holds_state(cls, "")
    )


def _fill(table: dict[Any, Any], rows: dict[Any, Any]) -> None:
    """Copy the rows into a table, keeping its nested tables the `defaultdict`s that they are."""
    for key, row in rows.items():
        if isinstance(row, dict):
            _fill(
                table[key]
                if getattr(table, "default_factory", None)
                else table.setdefault(key, {}),
                row,
            )
        else:
            table[key] = row
