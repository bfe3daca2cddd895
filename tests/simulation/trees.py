"""Checks of durable supervisors, which go by their histories and those of their children."""

from __future__ import annotations

from collections import defaultdict

from aion_actors import events
from tests.simulation import internals

_COUNTED = "every exit is counted once"
_BUDGET = "no budget is passed"
_OUTLIVES = "no child outlives its tree"


def check_end(world, history, run):
    """One that ends by its own code has stopped its children first."""
    life = next(each for each in history.lives if run in each)
    world.reached[f"tree: {type(run.end).__name__}"] += 1
    if getattr(run.end, "turn", 0):
        for child in open_children(world, history):
            if any(child.run.started.parent[1] == each.id for each in life):
                world.fail(_OUTLIVES, f"{history.id} has ended before {child.id}")
    starts, plan = _starts(life), _plan_of(life)
    for entry, most, _ in _workers(plan):
        if len(starts[entry["workflow_id"]]) > most:
            world.fail(_BUDGET, f"{history.id} started {entry['id']} more than {most} times")
    if plan["strategy"] == "one_for_one":
        for entry in plan["children"]:
            _check_restarts(world, history, life, entry, plan["delays"][0])


def check_at_rest(world):
    histories = world.record.histories
    for history in (each for each in histories.values() if each.is_supervisor):
        running = {each.id for each in open_children(world, history)}
        if history.ended:
            if running:
                world.fail(_OUTLIVES, f"{history.id} has ended, and {running} have not")
            continue
        is_stopping = history.cancel_requested or any(
            type(each) is events.ChildWorkflowStopRequested and _is_stopping(histories, each)
            for each in history.events[history.run.started.seq :]
        )
        if is_stopping or history.status != "running":
            continue
        if not running or histories[history.run.started.parent[0]].ended:
            world.fail(_OUTLIVES, f"{history.id} goes on with no child, or with no parent")
        for entry, _, is_permanent in _workers(_plan_of(history.lives[-1])):
            if is_permanent and entry["workflow_id"] not in running:
                world.fail(_COUNTED, f"{history.id} has left {entry['workflow_id']} down")


def check_counts(world, history, tree):
    """Hold what the query ``tree`` says, perhaps after a replay, against the recorded starts."""
    life = history.lives[-1]
    plan, starts = _plan_of(life), _starts(life)
    counts = {each["id"]: each["restarts"] for each in tree["children"]}
    for entry in (each for each in plan["children"] if "workflow_id" in each):
        count, steps = counts.get(entry["id"], 0), starts[entry["workflow_id"]]
        least = len(steps) - 1 if plan["strategy"] == "one_for_one" else 0
        if not least <= count <= len(steps):
            problem = (
                f"{history.id} counts {count} restarts of {entry['id']} in {len(steps)} starts"
            )
            world.fail(_COUNTED, problem)
    if plan["within"] is None:
        gave_up = type(getattr(history.run.end, "failure", None)).__name__ == "SupervisorGaveUp"
        world.reached["tree: gave up"] += gave_up
        total, most = sum(counts.values()), plan["max_restarts"]
        if total > most or (gave_up and total < most):
            world.fail(_BUDGET, f"{history.id} has made {total} restarts of {most}")


def _check_restarts(world, history, life, entry, least_delay):
    """Under one_for_one, a restart follows an exit that calls for one, and its delay."""
    id, exit = entry.get("workflow_id"), None
    steps = [
        (step, run.answers.get(ordinal))
        for run in life
        for ordinal, step in run.steps.items()
        if id is not None and getattr(step, "child_id", None) == id
    ]
    for index, (step, answer) in enumerate(steps):
        if index and type(step) is events.ChildWorkflowStarted:
            is_called_for = exit is not None and (
                entry["restart"] == "permanent"
                or (entry["restart"] == "transient" and hasattr(exit, "failure_data"))
            )
            if not is_called_for:
                world.fail(_COUNTED, f"{history.id} restarted {id} after {exit}")
            elif least_delay and world.wall_clock_is_steady():
                world.reached["tree: backed off"] += 1
                if step.recorded_microseconds < exit.recorded_microseconds + least_delay * 1e6:
                    world.fail("no deadline comes early", f"{history.id} restarted {id} too soon")
        exit = answer


def _is_stopping(histories, request):
    child = histories.get(request.child_id)
    return child is not None and child.cancel_requested and not child.ended


def _plan_of(life):
    return internals.plan_in(life[0].started.input_data)


def open_children(world, history):
    return [
        each
        for each in world.record.histories.values()
        if not each.ended and (each.run.started.parent or [None])[0] == history.id
    ]


def _starts(life):
    found = defaultdict(list)
    for step in (step for run in life for step in run.steps.values()):
        if type(step) is events.ChildWorkflowStarted:
            found[step.child_id].append(step)
    return found


def _workers(plan, most=1, is_permanent=True):
    """Each workflow of a tree, how often the budgets let it start, and whether it must stay up."""
    most *= 1 + plan["max_restarts"] if plan["within"] is None else float("inf")
    for entry in plan["children"]:
        stays_up = is_permanent and entry["restart"] == "permanent"
        if "supervisor" in entry:
            yield from _workers(entry["supervisor"], most, stays_up)
        else:
            yield entry, most, stays_up
