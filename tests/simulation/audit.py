"""Checks of the store as a whole, against what its histories say that it should hold."""

from __future__ import annotations

from collections import defaultdict

from aion_actors import events
from tests.simulation import internals
from tests.simulation.programs import PAIRED
from tests.simulation.record import token_of


def check_rows(world, *, at_rest=False):
    """These hold after any commit."""
    histories = world.record.histories
    found, wanted = internals.derived_rows(world.record.store, histories), defaultdict(list)
    open_activities = []
    for id, history in histories.items():
        run = history.run
        wanted["statuses"].append((id, history.status))
        wanted["types"].append(id)
        if history.tag is not None:
            wanted["attributes"].append((id, internals.attribute_row("tag", history.tag)))
        if not history.is_entity:
            wanted["ended"] += [(id, each.id) for each in history.runs if each.end]
        wanted["keys"] += [(id, token) for token in history.messages if token in world.keyed]
        taken = _taken(world, history, history.runs[:-1])
        wanted["backlog"] += [
            (id, message.seq)
            for token, message in history.messages.items()
            if message.seq < run.started.seq and token not in taken
        ]
        if history.ended:
            continue
        wanted["timers"] += [(id, run.id, *each) for each in run.deadlines.items()]
        for ordinal, step in run.open.items():
            target = getattr(step, "child_id", None) or getattr(step, "target_id", None)
            if target in histories and histories[target].run.started.parent != (
                id,
                run.id,
                ordinal,
            ):
                wanted["joiners"].append((target, id, run.id, ordinal))
            if isinstance(step, events.ActivityScheduled):
                open_activities.append((id, ordinal))
        if _has_work(history) and id not in found["work"]:
            world.fail("rows agree with histories", f"{id} has work, and no row says so")
    for rows in (found, wanted):
        # A join of another shard takes effect later, and can so outlast the run that made it.
        rows["joiners"] = [
            (target, id, run_id, ordinal)
            for target, id, run_id, ordinal in rows["joiners"]
            if not world.record.is_far(target, id)
            or (at_rest and run_id == histories[id].run.id and not histories[id].ended)
        ]
    tables = ("statuses", "types", "attributes", "ended", "keys", "backlog", "timers", "joiners")
    for table in tables:
        if sorted(found[table]) != sorted(wanted[table]):
            extra, lacking = (
                {*a[table]} - {*b[table]} for a, b in ((found, wanted), (wanted, found))
            )
            problem = f"{table} has {sorted(extra)} too many, and lacks {sorted(lacking)}"
            world.fail("rows agree with histories", problem)
    if stale := [each for each in found["heartbeats"] if each not in open_activities]:
        world.fail("rows agree with histories", f"the heartbeats {stale} are of no open activity")
    return found


def check_at_rest(world):
    """Nothing more will happen unless a caller acts, so nothing may be left half done."""
    record, found = world.record, check_rows(world, at_rest=True)
    for table in ("timers", "work"):
        stuck = [
            each
            for each in found[table]
            if record.histories[each if table == "work" else each[0]].status == "running"
            and not (table == "work" and _only_has_misfits(record.histories[each]))
        ]
        if stuck:
            world.fail("every run ends", f"the engine is idle, with {table} {stuck}")
    if record.inbox:
        world.fail("every caller is answered", f"the engine is idle, with inbox {record.inbox}")
    for request in found["awaited"]:
        history, seq = record.histories[request.workflow_id], getattr(request, "seq", None)
        if seq is None or history.ended or seq in history.outcomes:
            world.fail("every caller is answered", f"{request} is still awaited")
    for history in record.histories.values():
        for step in () if history.ended else history.run.open.values():
            child = record.histories.get(getattr(step, "child_id", None))
            if child is not None and child.ended:
                world.fail("every run ends", f"{history.id} has not been told the end of {step}")
            if isinstance(step, events.SignalSent) or getattr(step, "name", "") == "handle_cast":
                world.fail("every run ends", f"{history.id} has had no answer to {step}")


def check_messages(world):
    """Each was delivered once and in order, and was taken by the code once and in order."""
    record = world.record
    for history in record.histories.values():
        _check_taken(world, history)
        sent = defaultdict(list)
        for event in history.events:
            if isinstance(event, events.SignalSent | events.EntityMessageSent):
                sent[event.target_id].append(token_of(event))
        for id, tokens in sent.items():
            _check_order(world, history.id, id, tokens)
    for (sender, id), tokens in world.acknowledged.items():
        _check_order(world, sender, id, tokens)
        for token in tokens:
            if token not in record.histories[id].messages and token not in record.too_late:
                world.fail("nothing acknowledged is lost", f"{token} never reached {id}")
    for id, token, error in world.refused:
        if id in record.histories and token in record.histories[id].messages:
            world.fail("a refusal has no effect", f"{token} reached {id} despite {error!r}")


def _check_order(world, sender, id, tokens):
    messages = world.record.histories[id].messages if id in world.record.histories else {}
    numbers = [messages[token].seq for token in tokens if token in messages]
    if numbers != sorted(numbers):
        world.fail("messages keep their order", f"those of {sender} to {id} are {numbers}")


def _check_taken(world, history):
    seen = list(_observed(world, history, history.runs))
    misfits = {each.signal_seq for each in history.events if type(each) is events.SignalSetAside}
    passed_over = misfits | _discarded(history.events)
    arrived, taken = defaultdict(list), defaultdict(list)
    for token, message in history.messages.items():
        if message.seq not in passed_over:
            arrived[message.name if type(message) is events.SignalReceived else None].append(token)
    for kind, *what in seen:
        if kind == "took":
            taken[what[0]].append(what[1])
        elif kind == "began":
            taken[None].append(what[0])
        elif kind == "missed":
            # What won is a turn's arrival, or another signal.
            names, winner = what
            seq = history.messages[winner].seq if isinstance(winner, str) else winner
            for token in (each for name in names for each in arrived[name][len(taken[name]) :]):
                if history.messages[token].seq < seq:
                    problem = f"{history.id} let event {seq} beat {token}, which came first"
                    world.fail("history order settles every race", problem)
    for name, tokens in taken.items():
        if name in PAIRED:
            if len({*tokens} & {*arrived[name]}) != len(tokens):
                world.fail("a message is taken once", f"{history.id} took {tokens}")
        elif tokens != arrived[name][: len(tokens)]:
            problem = f"{history.id} took {tokens} of {arrived[name]}"
            world.fail("the k-th receive takes the k-th message", problem)
    left = len(misfits) + sum(map(len, arrived.values())) - sum(map(len, taken.values()))
    if left != history.head.pending_signals:
        problem = f"{history.id} left {left}, and its head counts {history.head.pending_signals}"
        world.fail("only a completed receive consumes", problem)
    if history.is_entity:
        total = 0
        for (_, token, state), message in zip(seen, history.messages.values(), strict=False):
            if state != total:
                world.fail("an entity keeps its state", f"{history.id} had {state} at {token}")
            total += not message.args[0].endswith("fail")
        if len(history.outcomes) != len(history.messages):
            world.fail("every caller is answered", f"{history.id} has not handled every message")


def _observed(world, history, runs):
    """What the committed turns of these runs saw."""
    for run in runs:
        for turn, _, *what in world.record.observations.get(run.id, ()):
            if run is not history.run or turn <= history.head.watermark:
                yield what


def _taken(world, history, runs):
    if not runs:
        return set()
    tokens = {
        what[2] if what[0] == "took" else what[1]
        for what in _observed(world, history, runs)
        if what[0] in ("took", "began")
    }
    discarded = _discarded(history.events[: runs[-1].end.seq])
    return tokens | {token_of(history.events[seq - 1]) for seq in discarded}


def _discarded(recorded):
    """The numbers of the updates that were answered without their handlers."""
    given_up = {each.message_seq for each in recorded if type(each) is events.MessageDiscarded}
    return given_up & {getattr(each, "request_seq", None) for each in recorded}


def _only_has_misfits(history):
    """Such a run keeps its row, so that the next engine offers them to its code."""
    return history.has(events.SignalSetAside, history.run.started.seq) and not _has_work(history)


def _has_work(history):
    run = history.run
    attempting = any(
        isinstance(step, events.ActivityScheduled) and ordinal not in run.deadlines
        for ordinal, step in run.open.items()
    )
    return history.status == "running" and (
        attempting or history.head.watermark < history.last_arrival
    )
