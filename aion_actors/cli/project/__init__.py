"""The commands that work on a whole project or store."""

import typer
from typer.core import TyperCommand

from aion_actors.cli.commands import command
from aion_actors.cli.project import check, init, migrate, run, serve, transfer
from aion_actors.cli.project.http import BareHttp


def register(app: typer.Typer) -> None:
    """Add them to the command."""
    command(app, panel="Project")(init.init)
    command(app, panel="Project")(serve.serve)
    serving = app.registered_commands[-1]
    serving.cls = type("Serve", (BareHttp, serving.cls or TyperCommand), {})
    command(app, panel="Project")(run.run)
    command(app, panel="Project")(check.check)
    command(app, panel="Store")(transfer.backup)
    command(app, panel="Store")(transfer.export)
    command(app, "import", panel="Store")(transfer.import_)
    command(app, panel="Store")(transfer.verify)
    command(app, panel="Store")(migrate.migrate)
