"""The commands that start, steer and inspect runs."""

import typer

from aion_actors.cli.commands import command
from aion_actors.cli.runs import calls, describing, events, listing, nodes, starting, steering, tree

_PANELS = {
    "Start and talk to runs": (
        starting.start,
        calls.signal,
        calls.query,
        calls.update,
        calls.result,
    ),
    "Steer runs": (
        steering.cancel,
        steering.terminate,
        steering.pause,
        steering.resume,
        steering.retry,
        steering.discard,
        steering.delete,
    ),
    "Inspect": (
        listing.list_,
        describing.describe,
        events.history,
        events.watch,
        tree.tree,
        nodes.nodes,
    ),
}


def register(app: typer.Typer) -> None:
    for panel, functions in _PANELS.items():
        for function in functions:
            command(app, function.__name__.removesuffix("_"), panel=panel)(function)
