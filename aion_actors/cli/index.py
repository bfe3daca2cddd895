"""Every command and its module, which is imported only when that command is asked for."""

from __future__ import annotations

import importlib
from typing import Any

import typer

from aion_actors.cli.commands import Group, command, group

# By the panel of the help that lists them, in its order. A function is named after its command.
_PANELS = {
    "Project": {
        "init": "project.init",
        "serve": "project.serve",
        "worker": "project.worker",
        "run": "project.run",
        "check": "project.check",
    },
    "Store": {
        "backup": "project.transfer",
        "export": "project.transfer",
        "import": "project.transfer",
        "verify": "project.transfer",
        "migrate": "project.migrate",
        "keygen": "project.keys",
        "rekey": "project.keys",
    },
    "Start and talk to runs": {
        "start": "runs.starting",
        "signal": "runs.calls",
        "query": "runs.calls",
        "update": "runs.calls",
        "resolve": "runs.promises",
        "reject": "runs.promises",
        "result": "runs.calls",
    },
    "Steer runs": {
        "cancel": "runs.steering",
        "terminate": "runs.steering",
        "pause": "runs.steering",
        "resume": "runs.steering",
        "retry": "runs.steering",
        "fork": "runs.forking",
        "discard": "runs.steering",
        "delete": "runs.steering",
        "schedule": "schedules",
        "queues": "queues",
        "outbox": "outbox",
    },
    "Inspect": {
        "list": "runs.listing",
        "describe": "runs.describing",
        "history": "runs.events",
        "watch": "runs.events",
        "stream": "runs.streams",
        "tree": "runs.tree",
        "nodes": "runs.nodes",
    },
    "": {"demo": "demo.command", "bench": "bench.command"},
}
_PANEL_OF = {name: panel for panel, commands in _PANELS.items() for name in commands}


def root() -> Any:
    """Return the ``aion`` command."""
    app = group("Durable workflows for Python, with no server to run.", _Root)
    return typer.main.get_command(app)


class _Root(Group):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_PANEL_OF)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # For a mistyped name, typer suggests the nearest of those that have been added.
        for name in [cmd_name] if cmd_name in _PANEL_OF else _PANEL_OF:
            if name not in self.commands:
                self.add_command(_load(name), name)
        return self.commands.get(cmd_name)


def _load(name: str) -> Any:
    panel, app = _PANEL_OF[name], group("")
    module = importlib.import_module(f"aion_actors.cli.{_PANELS[panel][name]}")
    if name in ("schedule", "queues", "outbox"):
        app.add_typer(module.app, name=name, rich_help_panel=panel)
    elif name == "demo":
        app.command()(module.demo)  # It has a store of its own, and so takes no shared options.
    else:
        function = getattr(module, f"{name}_", None) or getattr(module, name)
        command(app, name, panel=panel)(function)
    return typer.main.get_group(app).commands[name]
