"""Checks of the store as a whole, against what its histories say that it should hold."""

from __future__ import annotations

import itertools
from collections import defaultdict

from aion_actors import events
from tests.simulation import internals
from tests.simulation.programs import PAIRED
from tests.simulation.record import ends_in_snapshot, token_of
from tests.simulation.workflows import DIAL


def check_rows(world, *, at_rest=False):
    """These hold after any commit."""
    histories = world.record.histories
    found, wanted = internals.derived_rows(world.record.store, histories), defaultdict(list)
    open_activities = []
    fired = [internals.request_in(d) for kind, _, d in world.record.deferred if kind == "TimerDue"]
    found["timers"] += [
        (each.workflow_id, each.run_id, each.ordinal, run.deadlines[each.ordinal])
        for each in fired
        if (run := histories[each.workflow_id].run).id == each.run_id
        and each.ordinal in run.deadlines
    ]
    for id, history in histories.items():
        run = history.run
        wanted["statuses"].append((id, history.status))
        wanted["types"].append(id)
        wanted["attributes"] += [
            (id, internals.attribute_row(name, value))
            for name, value in history.attributes.items()
            if value is not None
        ]
        stored = itertools.takewhile(lambda each: not ends_in_snapshot(each), history.runs[::-1])
        wanted["ended"] += [(id, each.id) for each in stored if each.end]
        wanted["ended"] += [
            (id, each.id)
            for each in history.runs
            if ends_in_snapshot(each) and (id, each.started.seq) in found["writers"]
        ]
        wanted["keys"] += [(id, token) for token in history.messages if token in world.keyed]
        life = history.lives[-1]
        taken = _taken(world, history, life[:-1])
        wanted["backlog"] += [
            (id, message.seq)
            for token, message in history.messages.items()
            if life[0].started.seq < message.seq < run.started.seq and token not in taken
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
            and not (table == "work" and world.queue_checks.waits_for_a_place(each))
        ]
        if stuck:
            world.fail("every run ends", f"the engine is idle, with {table} {stuck}")
    if record.inbox:
        world.fail("every caller is answered", f"the engine is idle, with inbox {record.inbox}")
    for kind, id, _ in record.deferred:
        if record.histories[id].status not in ("paused", "stalled", "queued"):
            world.fail("every caller is answered", f"the engine is idle, with a {kind} for {id}")
    for request in found["awaited"]:
        history, seq = record.histories[request.workflow_id], getattr(request, "seq", None)
        if seq is None or history.ended or seq in history.outcomes:
            world.fail("every caller is answered", f"{request} is still awaited")
    for history in record.histories.values():
        if history.type == "Dial" and history.status == "running":
            _check_machine_at_rest(world, history)
        for step in () if history.ended else history.run.open.values():
            child = record.histories.get(getattr(step, "child_id", None))
            if child is not None and child.ended:
                world.fail("every run ends", f"{history.id} has not been told the end of {step}")
            if isinstance(step, events.SignalSent) or getattr(step, "name", "") == "handle_cast":
                world.fail("every run ends", f"{history.id} has had no answer to {step}")


def _check_machine_at_rest(world, history):
    life, state = history.lives[-1], history.attributes["state"]
    dealt_with = _taken(world, history, life)
    waiting = [
        token
        for token, message in history.messages.items()
        if message.seq > life[0].started.seq and token not in dealt_with
        if type(message) is events.SignalReceived and message.payload == token
    ]
    world.reached["machine: signal postponed"] += bool(waiting)
    if state == "timed" or any(history.messages[each].name in DIAL[state] for each in waiting):
        world.fail("a machine misses no event", f"{history.id} rests in {state} with {waiting}")


def check_messages(world):
    """Each was delivered once and in order, and was taken by the code once and in order."""
    record = world.record
    for history in record.histories.values():
        for life in history.lives:
            _check_taken(world, history, life)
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
    for id, tokens in sorted(record.lines):
        _check_order(world, "its queue", id, tokens)
    for id, token, error in world.refused:
        if id in record.histories and token in record.histories[id].messages:
            world.fail("a refusal has no effect", f"{token} reached {id} despite {error!r}")


def _check_order(world, sender, id, tokens):
    messages = world.record.histories[id].messages if id in world.record.histories else {}
    numbers = [messages[token].seq for token in tokens if token in messages]
    if numbers != sorted(numbers):
        world.fail("messages keep their order", f"those of {sender} to {id} are {numbers}")


def _check_taken(world, history, life):
    seen, recorded = list(_observed(world, history, life)), history.events_of(life)
    misfits = {each.signal_seq for each in recorded if type(each) is events.SignalSetAside}
    passed_over = misfits | _discarded(recorded)
    messages = {
        token: message
        for token, message in history.messages.items()
        if recorded[0].seq < message.seq <= recorded[-1].seq and message.seq not in passed_over
    }
    arrived, taken = defaultdict(list), defaultdict(list)
    for token, message in messages.items():
        arrived[message.name if type(message) is events.SignalReceived else None].append(token)
    for kind, *what in seen:
        if kind == "took":
            taken[what[0]].append(what[1])
        elif kind == "began":
            taken[None].append(what[0])
        elif kind == "woken":
            token, first_turn, turn = what
            if turn != max(first_turn, messages[token].seq):
                world.fail("a NIF misses no wake", f"{history.id} took {token} in turn {turn}")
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
    if life is history.lives[-1] and left != history.head.pending_signals:
        problem = f"{history.id} left {left}, and its head counts {history.head.pending_signals}"
        world.fail("only a completed receive consumes", problem)
    if history.is_entity:
        _check_entity(world, history, list(messages), seen)
    elif history.type == "Dial":
        _check_machine(world, history, seen)


def _check_entity(world, history, tokens, seen):
    total, counted = 0, [what for kind, *what in seen if kind == "counted"]
    for token, mode, state in counted:
        if state != total:
            world.fail("an entity keeps its state", f"{history.id} had {state} at {token}")
        total += mode != "fail"
    if (handled := [each[0] for each in counted]) != tokens:
        world.fail("messages keep their order", f"{history.id} handled {handled} of {tokens}")
    updates = sum(type(each) is events.UpdateRequested for each in history.messages.values())
    if len(history.outcomes) != updates:
        world.fail("every caller is answered", f"{history.id} has not handled every message")


def _check_machine(world, history, seen):
    state, count = "left", 0
    for had_state, name, had_count in (what for kind, *what in seen if kind == "turned"):
        if (had_state, had_count) != (state, count):
            problem = f"{history.id} had {had_state, had_count} in place of {state, count}"
            world.fail("a machine keeps its state", problem)
            return
        state, count = (DIAL[state][name], count + 1) if name else ("right", count)


def _observed(world, history, runs):
    """What the committed turns of these runs saw."""
    for run in runs:
        for turn, _, *what in world.record.observations.get(run.id, ()):
            if getattr(run.end, "turn", 0) or turn <= run.watermark:
                yield what


def _taken(world, history, runs):
    if not runs:
        return set()
    tokens = {
        what[2] if what[0] == "took" else what[1]
        for what in _observed(world, history, runs)
        if what[0] in ("took", "began")
    }
    discarded = _discarded(history.events_of(runs))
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
