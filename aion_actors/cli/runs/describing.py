"""``aion describe``: where a run stands, why, and what to do about it."""

from __future__ import annotations

import shlex
from datetime import UTC, datetime

from aion_actors.cli.loop import complete
from aion_actors.cli.options import Options
from aion_actors.cli.output import Cell, Styled, moment, on_terminal, print_json, print_line, span
from aion_actors.cli.runs.common import Id, MaxValueBytes, styled_status
from aion_actors.cli.runs.tree import print_tree
from aion_actors.model.status import Status
from aion_actors.operations.event_records import describe_place
from aion_actors.operations.forms import Children, Machine, OpenStep, RunDetails
from aion_actors.operations.json_values import dumps

_LABEL_WIDTH = 13
_VALUE_BYTES_ON_A_TERMINAL = 2000
_STEPS_ON_A_TERMINAL = 20
_EARLIER_RUNS = 5
_FOR_AN_ENGINE = ", once an engine starts"
_DUE = {"activity": "next", "queue": "times out"}


def describe(options: Options, id: Id, max_value_bytes: MaxValueBytes = None) -> None:
    """Show where a run stands: what it waits for, its attempts, and why it failed.

    It also gives the arguments and result, what is unhandled, what to do next, earlier runs,
    streams, and the state of a machine, an entity or a durable supervisor. A terminal gets 20 of
    the waits, failing ones first, and no value over 2,000 bytes.
    """
    if max_value_bytes is None and on_terminal() and not options.json:
        max_value_bytes = _VALUE_BYTES_ON_A_TERMINAL
    with options.operations() as operations:
        run = complete(operations.runs.describe(id, max_value_bytes))
    if options.json:
        print_json(run)
        return
    _print_facts(run)
    if run.machine is not None:
        _print_machine(run.machine)
    if run.children is not None:
        _print_children(run.children)
    _print_earlier_runs(run)
    _print_streams(run)
    if run.tree is None:
        _print_steps(run.waiting_for)
    else:
        _print_steps([step for step in run.waiting_for if step.kind != "child"])
        print_tree(run.tree, "tree".ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH)
    for item in run.unhandled:
        which = (
            f" (event {item.seq})" if item.seq else f" ({item.count:,} times)" * (item.count > 1)
        )
        _field("unhandled", Styled(f"{item.kind} {item.name}", "cyan"), f"{which}: {item.reason}")
    _block("reason", run.reason)
    _block("traceback", run.traceback)
    if advice := _advice(run):
        _field("next", Styled(advice, "bold"))
    if run.suggested_retry is not None and not _is_stopping(run):
        _block("  repeats", "\n".join(run.suggested_retry.repeats) or "no step")


def _print_facts(run: RunDetails) -> None:
    version = f", version {run.version}" if run.version else ""
    cancelling = ", and asked to cancel" if run.cancel_requested and not run.status.ended else ""
    _field("id", run.id)
    _field("workflow", run.workflow_type + version)
    _field("status", styled_status(run.status), f" since {_when(run.since)}{cancelling}")
    if run.pending_changes:
        _field("pending", Styled(", then ".join(run.pending_changes), "yellow"), _FOR_AN_ENGINE)
    _field("started", _when(run.started_at))
    _field("run id", run.run_id)
    _field("events", f"{run.event_count:,}, the latest at {_when(run.updated_at)}")
    _block("parent", run.parent_id)
    if (original := run.forked_from) is not None:
        point = "" if original.from_seq is None else f", before event {original.from_seq}"
        _field("fork of", f"{original.id}, run {original.run_id}{point}")
    _block("schedule", run.schedule)
    _block("placed in", describe_place(run.queue, run.group, run.priority))
    if run.attributes:
        _field("attributes", dumps(run.attributes))
    if run.headers:
        _field("headers", dumps(run.headers))
    if run.args and run.tree is None:
        _field("args", dumps(run.args))
    if run.snapshot is not None:
        _field("snapshot", dumps(run.snapshot))
    if run.status is Status.COMPLETED:
        _field("result", dumps(run.result))
    if run.pending_signals:
        _field("signals", f"{run.pending_signals:,} that its code has not taken")
    if run.pending_requests:
        what = "a validator" if run.engine_running else "an engine"
        _field("requests", f"{run.pending_requests:,} waiting for {what}, and not in its history")
    if run.next_run_id is not None:
        _field("next run", f"{run.next_run_id}, a debounced start, begins once this one has ended")


def _print_machine(machine: Machine) -> None:
    since = f" since {_when(machine.since)}" if machine.since else ""
    _field("state", Styled(machine.state, "cyan"), since)
    ordered = sorted(machine.transitions, key=lambda each: (not each.is_latest, -each.count))
    shown = ordered[:_STEPS_ON_A_TERMINAL] if on_terminal() else ordered
    for each in shown:
        cause = "its timeout" if each.signal is None else f"signal {each.signal}"
        times = f", {each.count:,} times" * (each.count > 1) + " (the latest)" * each.is_latest
        _field("transition", f"{each.source} -> {each.target} on {cause}{times}")
    if len(ordered) > len(shown):
        _field("transition", f"{len(ordered) - len(shown):,} more, which --json lists")


def _print_children(children: Children) -> None:
    for child in children.troubled:
        _field("child", Styled(child.id, "cyan"), " ", styled_status(child.status))
        _block("  reason", child.reason)
    counts = ", ".join(f"{count:,} {status}" for status, count in children.counts.items())
    _field(
        "children",
        counts + "; and older ones, which `aion list --parent` lists" * children.has_more,
    )


def _print_earlier_runs(run: RunDetails) -> None:
    shown = run.earlier_runs[:_EARLIER_RUNS]
    for each in shown:
        ending = (each.ending or "ended").replace("_", " ")
        _field("earlier run", f"{each.run_id} {ending} at {_when(each.ended_at)}")
    if more := len(run.earlier_runs) - len(shown) + run.more_earlier_runs:
        _field("earlier run", f"{more:,} more")


def _print_streams(run: RunDetails) -> None:
    shown = list(run.streams.items())[: _STEPS_ON_A_TERMINAL if on_terminal() else None]
    for name, offset in shown:
        _field("stream", Styled(name, "cyan"), f" up to offset {offset}")
    if run.has_more_streams or len(shown) < len(run.streams):
        _field("stream", "more, which `aion stream` lists")


def _print_steps(steps: list[OpenStep]) -> None:
    # Among thousands of steps, those that have failed or are held up are the ones to see.
    ordered = sorted(steps, key=lambda step: (step.last_failure is None, step.reason is None))
    shown = ordered[:_STEPS_ON_A_TERMINAL] if on_terminal() else ordered
    tracebacks = set()
    for step in shown:
        parts = [f"since {_when(step.since)}"]
        if step.held_by:
            parts.append(f"an undo that starts once {', '.join(step.held_by)} has stopped")
        elif step.attempt is not None:
            parts.append(f"attempt {step.attempt}")
        if step.kind == "activity" and step.queue is not None:
            parts.append(f"in {describe_place(step.queue, step.group, step.priority)}")
        if step.payload_type is not None:
            parts.append(f"with a payload of type {step.payload_type}")
        if step.due_at is not None:
            parts.append(f"{_DUE.get(step.kind, 'due')} at {_when(step.due_at)}")
        what = step.kind if step.name is None else f"{step.kind} {step.name}"
        _field("waiting for", Styled(what, "cyan"), f" {', '.join(parts)}")
        _block("  because", step.reason)
        if step.last_heartbeat is not None:
            _field("  heartbeat", dumps(step.last_heartbeat))
        _block("  failure", step.last_failure)
        if step.last_traceback not in tracebacks:
            tracebacks.add(step.last_traceback)
            _block("  traceback", step.last_traceback)
    if len(steps) > len(shown):
        _field("waiting for", f"{len(steps) - len(shown):,} more, which --json lists")


def _is_stopping(run: RunDetails) -> bool:
    return run.cancel_requested or not {"cancel", "terminate"}.isdisjoint(run.pending_changes)


def _advice(run: RunDetails) -> str | None:
    def line(verb: str, id: str = run.id, last: str = "") -> str:
        return f"`aion {verb} {'-- ' if id.startswith('-') else ''}{shlex.quote(id)}{last}`"

    engine = "" if run.engine_running else ", with an engine running"
    match run.status:
        case _ if "terminate" in run.pending_changes:
            return "it is terminated as soon as an engine starts, as with `aion serve`"
        case Status.STALLED if _is_stopping(run):
            return (
                f"once its code is fixed and the engine restarted, or after {line('retry')}, it "
                f"cleans up and is cancelled; {line('terminate')} ends it now, with no clean-up"
            )
        case Status.PAUSED if run.pending_changes[-1:] == ["resume"]:
            return "it goes on as soon as an engine starts, as with `aion serve`"
        case Status.PAUSED if _is_stopping(run):
            return f"after {line('resume')}{engine}, it cleans up and is cancelled"
        case Status.STALLED if run.suggested_retry is not None:
            return (
                "restore the old code and restart the engine; or, if the new code is right, "
                f"`{run.suggested_retry.command}`{engine}, which may take these steps again:"
            )
        case Status.STALLED:
            discard = f"{line('discard', last=' EVENT')} gives up one message, and "
            return (
                f"nothing is lost: fix the code and restart the engine, or {line('retry')} if the "
                f"cause has passed; {discard if run.unhandled else ''}{line('terminate')} gives up"
            )
        case Status.FAILED if run.parent_id is not None:
            return f"its parent may have taken the failure: see {line('describe', run.parent_id)}"
        case Status.FAILED:
            return f"fix the cause, then {line('retry')}{engine}; finished steps are not repeated"
        case Status.PAUSED:
            return line("resume") + engine
        case Status.QUEUED if not run.engine_running:
            return "no engine is running, so it cannot begin; start one, as with `aion serve`"
        case Status.QUEUED if any(step.kind == "queue" for step in run.waiting_for):
            return "`aion queues` shows its queue, and can resume it or change its limits"
        case Status.RUNNING if not run.engine_running:
            return (
                "no engine is running, so it cannot go on, and the signals that it waits for are "
                "not known; start one, as with `aion serve`"
            )
    return None


def _when(time: datetime) -> str:
    seconds = (datetime.now(UTC) - time).total_seconds()
    return f"{moment(time)} ({f'{span(seconds)} ago' if seconds >= 0 else f'in {span(-seconds)}'})"


def _field(label: str, *cells: Cell) -> None:
    print_line(Styled(label.ljust(_LABEL_WIDTH), "dim"), *cells)


def _block(label: str, text: str | None) -> None:
    """Its later lines are indented, so that none can pass for a field."""
    for at, line in enumerate(text.rstrip().split("\n") if text else ()):
        _field("" if at else label, line)
