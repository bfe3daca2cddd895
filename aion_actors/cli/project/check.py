"""``aion check``."""

from __future__ import annotations

import contextlib
import logging
from typing import Annotated

import attrs
import typer

from aion_actors.cli.exits import ExitCode
from aion_actors.cli.options import Options, prints_aside
from aion_actors.cli.output import Styled, print_json, print_line, progress
from aion_actors.cli.project.user_code import naming_the_line
from aion_actors.model.errors import StoreError
from aion_actors.model.settings import check_settings
from aion_actors.model.status import Status
from aion_actors.operations.checking import (
    CheckReport,
    Finding,
    check_runs,
    check_schedules,
    choose_runs,
)
from aion_actors.stores.contract import Store
from aion_actors.stores.opening import MEMORY, open_shared_store


def check(
    options: Options,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="By default, every open run.")
    ] = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="NAME", help="Only runs of this workflow. Repeatable."),
    ] = None,
    allow_stalled: Annotated[
        bool, typer.Option("--allow-stalled", help="Do not fail for runs that are already stalled.")
    ] = False,
    max_turn_time: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How long code may run without waiting."),
    ] = None,
) -> None:
    """Replay the open runs against the code on disk, as before a deploy. Nothing is written.

    It replays each history, and rehearses the turns that the run has yet to take. Without ids it
    also checks each schedule's arguments. It runs no activity, and an engine may be running. The
    exit code is 4 if a run would not go on, for one of these kinds of problem:

    mismatch: the history has steps that the code does not take, or other arguments.

    not_loaded: the modules lack the run's workflow or its version.

    crash: the code raises something that is not a Failure.

    never_yields: the code runs for max_turn_time without waiting or taking a step.

    cannot_run: stored values or queued requests no longer fit their annotations, the run is at
    max_events, or it needs a queue that the config lacks. If the config declares none, the store's
    queues count.

    damaged: the history cannot be read.

    A clean check says nothing of code that no run has reached yet, or of signals that are queued
    for an engine. A run stalled by max_turn_time or max_activity_crashes needs `aion retry` even
    once it is fixed.

    JSON: ok, checked, ended, fixed (stalled runs whose code now fits), schedules (why each
    misfits), and findings: id, workflow_type, version, status, problem. A problem has kind, message
    and location; a mismatch adds step, expected and actual, and a crash traceback.
    """
    with naming_the_line():
        config = options.load_config()
    settings, registry, location = config.settings, config.registry, config.store
    if max_turn_time is not None:
        given = check_settings({"max_turn_time": max_turn_time})
        settings = attrs.evolve(settings, max_turn_time=given.max_turn_time)
    if isinstance(location, Store) or location == MEMORY:
        raise StoreError("an in-memory store has no runs to check; give --store FOLDER")
    # What a rehearsed turn logs has not happened.
    logging.disable(logging.CRITICAL)
    with (
        contextlib.closing(open_shared_store(location, create=False)) as store,
        progress("Replaying") as advance,
        prints_aside(),
    ):
        chosen = choose_runs(store, registry, ids or (), types or ())
        total = len(chosen)
        report = check_runs(
            store, registry, settings, chosen, lambda done: advance(done, total), config.adapter()
        )
        if not ids:
            report.schedules = check_schedules(store, registry, types or ())
    ok = all(allow_stalled and each.status is Status.STALLED for each in report.findings)
    ok = ok and not report.schedules
    if options.json:
        print_json({"ok": ok, **vars(report)})
    else:
        for finding in report.findings:
            _print_finding(finding)
        for name, problem in report.schedules.items():
            print_line(Styled(name, "bold"), " (a schedule): ", Styled("cannot run", "red"))
            print_line(f"  {problem}")
        print_line(Styled(_summary(report), "green" if ok else "bold red"))
    if not ok:
        raise typer.Exit(ExitCode.STALLED)


def _print_finding(finding: Finding) -> None:
    problem = finding.problem
    again = ", already stalled and would stall again" if finding.status is Status.STALLED else ""
    print_line(
        Styled(finding.id, "bold"),
        f" ({finding.workflow_type} version {finding.version}): ",
        Styled(problem.kind.replace("_", " "), "red"),
        again,
    )
    print_line(f"  {problem.message}")
    if problem.location is not None:
        print_line(f"  at {problem.location}")


def _summary(report: CheckReport) -> str:
    count, bad = report.checked, len(report.findings)
    stalled = sum(each.status is Status.STALLED for each in report.findings)
    verdict = f"{bad:,} would not go on" if bad else "no problems"
    verdict += f" ({stalled:,} already stalled)" if stalled else ""
    text = f"Checked {count:,} open run{'' if count == 1 else 's'}: {verdict}."
    if report.schedules:
        text += f" The runs of {len(report.schedules):,} of the schedules would stall."
    if report.fixed:
        text += f" The code now fits {len(report.fixed):,} that had stalled."
    if report.ended:
        text += f" Left out {report.ended:,} that had ended."
    return text
