"""``aion resolve`` and ``aion reject``."""

from __future__ import annotations

from typing import Annotated

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.runs.common import print_change, reader_for

Token = Annotated[str, typer.Argument(metavar="TOKEN", help="The promise's token.")]


def resolve(
    options: Options,
    token: Token,
    value: Annotated[
        str | None,
        typer.Argument(metavar="VALUE", help="JSON, a plain word, @file, or - for stdin."),
    ] = None,
) -> None:
    """Give a promise its value.

    The value is null by default. One that does not fit is an error, and the promise stays open.
    Other users can read the token in ps. JSON: workflow_id.
    """
    with options.operations() as operations:
        given = None if value is None else reader_for(operations).value(value, "the value")
        settled = complete(operations.promises.resolve(token, given))
        line = f"resolved a promise of {settled.workflow_id}"
        print_change(options, settled, line, queued=not operations.has_engine())


def reject(
    options: Options,
    token: Token,
    message: Annotated[str, typer.Argument(metavar="MESSAGE", help="The failure's message.")],
) -> None:
    """Have a failure raised where a promise is awaited."""
    with options.operations() as operations:
        settled = complete(operations.promises.reject(token, message))
        line = f"rejected a promise of {settled.workflow_id}"
        print_change(options, settled, line, queued=not operations.has_engine())
