"""``aion cancel``, ``terminate``, ``pause``, ``resume``, ``retry``, ``discard`` and ``delete``."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import typer

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import note
from aion_actors.cli.runs.bulk import ManyOptions, OptionalId, act_on_many, check_choice
from aion_actors.cli.runs.common import Id, print_change, print_outcome
from aion_actors.client.bulk import DELETE, RETRY, stopping
from aion_actors.model.status import Status
from aion_actors.operations.forms import RunSummary
from aion_actors.operations.runs import Runs

Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Kept in the run's history.")]


def cancel(
    options: Options, id: OptionalId = None, reason: Reason = None, *, many: ManyOptions
) -> None:
    """Ask a run, or all that pass the filters, to stop. Clean-up code runs."""
    check_choice(id, many)
    if id is None:
        act_on_many(options, many, lambda _: stopping("cancel", reason))
    else:
        run = _steer(options, lambda runs: runs.cancel(id, reason), f"asked {id} to cancel")
        if run.status in (Status.STALLED, Status.PAUSED):
            note(f"it is {run.status}, and is cancelled once it goes on; terminate ends it at once")


def terminate(
    options: Options, id: OptionalId = None, reason: Reason = None, *, many: ManyOptions
) -> None:
    """End a run, or all that pass the filters, at once and with no clean-up."""
    check_choice(id, many)
    if id is None:
        act_on_many(options, many, lambda _: stopping("terminate", reason))
    else:
        _steer(options, lambda runs: runs.terminate(id, reason), f"terminated {id}")


def pause(options: Options, id: Id) -> None:
    """Run none of a run's code until it is resumed."""
    _steer(options, lambda runs: runs.pause(id), f"paused {id}")


def resume(options: Options, id: Id) -> None:
    """Let a paused run go on."""
    _steer(options, lambda runs: runs.resume(id), f"resumed {id}")


def retry(
    options: Options,
    id: OptionalId = None,
    from_seq: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Abandon the history from this event on."),
    ] = None,
    *,
    many: ManyOptions,
) -> None:
    """Try a stalled or failed run again, or many by filters. Finished steps are not repeated."""
    check_choice(id, many)
    if id is None:
        if from_seq is not None:
            raise typer.BadParameter("--from-seq is for one run, so it needs an ID")
        act_on_many(options, many, lambda _: RETRY)
        return
    with options.operations() as operations:
        print_outcome(options, complete(operations.runs.retry(id, from_seq)), f"retried {id}")


def discard(
    options: Options,
    id: Id,
    seq: Annotated[int, typer.Argument(min=1, help="Its event's number, from `aion describe`.")],
) -> None:
    """Give up an update or a signal that holds a run up."""
    with options.operations() as operations:
        run = complete(operations.runs.discard(id, seq))
        print_outcome(options, run, f"discarded event {seq} of {id}")


def delete(options: Options, id: OptionalId = None, *, many: ManyOptions) -> None:
    """Remove all that is stored of a run that has ended, or of many by filters."""
    check_choice(id, many)
    if id is None:
        act_on_many(options, many, lambda _: DELETE)
        return
    with options.operations() as operations:
        run = complete(operations.runs.get(id))
        complete(operations.runs.delete(id))
        print_outcome(options, run, f"deleted {id}")


def _steer(
    options: Options, change: Callable[[Runs], Coroutine[Any, Any, RunSummary]], line: str
) -> RunSummary:
    with options.operations() as operations:
        run = complete(change(operations.runs))
        print_change(options, run, line, queued=not operations.has_engine())
    return run
