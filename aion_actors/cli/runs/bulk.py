"""What ``aion retry`` and the like do when they are given filters in place of an id."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import typer

from aion_actors.cli.commands import MadeBy
from aion_actors.cli.exits import ExitCode
from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import note, progress
from aion_actors.cli.runs.common import print_outcome
from aion_actors.cli.runs.filtering import PANEL, FilterOptions
from aion_actors.cli.runs.listing import hint_at_type, print_runs
from aion_actors.client.bulk import Action, BulkResult, carry_out
from aion_actors.model.errors import InvalidValue
from aion_actors.model.text import printable
from aion_actors.operations.bulk import BulkPreview
from aion_actors.operations.filters import Filters
from aion_actors.operations.verbs import Operations

_REFUSALS_SHOWN = 10
_DONE = {
    "retry": "retried",
    "cancel": "asked to cancel",
    "terminate": "terminated",
    "signal": "signalled",
    "delete": "deleted",
}
_LEFT_OUT = {"retry": "not failed or stalled", "delete": "still open"}


@dataclass
class Many:
    """The options of a command that can act on many runs."""

    filters: FilterOptions
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Only the newest so many.", rich_help_panel=PANEL),
    ] = None
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask first.", rich_help_panel=PANEL)
    ] = False
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say which runs.", rich_help_panel=PANEL)
    ] = False

    @property
    def is_given(self) -> bool:
        return self.filters != Filters() or self.limit is not None or self.dry_run


ManyOptions = Annotated[Many, MadeBy(Many)]
OptionalId = Annotated[
    str | None, typer.Argument(metavar="ID", help="The workflow id. Or else give filters.")
]


def check_choice(id: str | None, many: Many) -> None:
    """Raise a usage error unless there is either an id or a filter."""
    if (id is not None) == many.is_given:
        raise typer.BadParameter("give either an ID, or filters such as --status")


def act_on_many(
    options: Options,
    many: Many,
    make_action: Callable[[Operations], Action],
    what: str = "",
) -> None:
    """Show which runs match, ask, and act on those very runs.

    `what` ends the question.
    """
    with options.operations() as operations:
        action = make_action(operations)
        with operations.bulk.selection(action.verb, many.filters, many.limit) as selection:
            with progress("Finding runs"):
                preview = complete(operations.bulk.choose(selection))
            if many.filters.type and not selection.count:
                hint_at_type(selection.gateway.store, many.filters.type)
            doing = f"{action.verb} {_runs(preview.count)}{what}"
            if many.dry_run:
                if not options.json:
                    _show(preview, action.verb)
                print_outcome(options, preview, f"would {doing}")
                return
            if not many.yes:
                _confirm(preview, action.verb, doing)
            if action.advice and preview.count:
                note(action.advice)
            try:
                with progress(action.verb.capitalize()) as advance:
                    result = complete(carry_out(action, selection, advance))
            except KeyboardInterrupt:
                note(f"the {action.verb} has reached only some of the runs; repeat it to finish")
                raise
    _report(options, action.verb, result)
    if result.refused > preview.left_out:
        raise typer.Exit(ExitCode.ERROR)


def _confirm(preview: BulkPreview, verb: str, doing: str) -> None:
    """Even with no run to act on, so that a script fails on the day that it is written."""
    if sys.stdin is None or not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise InvalidValue(f"this would {doing}, and there is no terminal to ask on; give --yes")
    if preview.count:
        _show(preview, verb)
        print(printable(f"Go ahead and {doing}? [y/N] "), end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            note("nothing was changed")
            raise typer.Exit(ExitCode.ERROR)


def _show(preview: BulkPreview, verb: str) -> None:
    """On stderr, since stdout may be going to a file."""
    with contextlib.redirect_stdout(sys.stderr):
        print_runs(preview.runs)
    if (more := preview.count - len(preview.runs)) > 0:
        note(f"and {more:,} more")
    if preview.left_out:
        why = _LEFT_OUT.get(verb, "ended, or entities that --type does not name")
        note(f"leaving out {_runs(preview.left_out)}: {why}")


def _report(options: Options, verb: str, result: BulkResult) -> None:
    others = {
        "queued for the next engine": result.queued,
        "skipped, having changed meanwhile": result.skipped,
        "refused": result.refused,
    }
    parts = [f"{count:,} {what}" for what, count in others.items() if count]
    print_outcome(options, result, "; ".join([f"{_DONE[verb]} {_runs(result.done)}", *parts]))
    for reason in () if options.json else list(result.refusals.values())[:_REFUSALS_SHOWN]:
        note(reason)


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count:,} runs"
