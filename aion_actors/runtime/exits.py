"""Links, monitors and exit signals: how one process's end reaches the others."""

from __future__ import annotations

import logging
import reprlib

from aion_actors.model.errors import ProcessExited
from aion_actors.model.logs import escape_traceback
from aion_actors.runtime import mailbox
from aion_actors.runtime.coroutines import Dropped, discard
from aion_actors.runtime.messages import Down, Exited, is_reason
from aion_actors.runtime.state import NO_MESSAGE, Owed, ProcessState, Ref, Stopping, Ties

logger = logging.getLogger("aion_actors")
logger.addFilter(escape_traceback)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def link(one: ProcessState, other: ProcessState) -> None:
    if one is not other:
        one.tied().links[other] = None
        other.tied().links[one] = None


def link_child(parent: ProcessState, child: ProcessState) -> None:
    """Link a process that has just been launched, and so has no ties, to the one that did it."""
    if not parent.alive:
        end(child, parent.reason)
        return
    ties = child.ties = Ties()
    ties.parent = parent
    ties.links[parent] = (parent.ties or parent.tied()).links[child] = None


def unlink(one: ProcessState, other: ProcessState) -> None:
    if one.ties is not None:
        one.ties.links.pop(other, None)
    if other.ties is not None:
        other.ties.links.pop(one, None)


def monitor(watcher: ProcessState, target: ProcessState) -> Ref:
    ref = Ref(watcher, target)
    ours, theirs = watcher.tied(), target.tied()
    ours.watching, theirs.monitors = ours.watching or {}, theirs.monitors or {}
    ours.watching[ref] = theirs.monitors[ref] = None
    return ref


def demonitor(ref: Ref) -> None:
    target, ref._target = ref._target, None
    if target is not None and target.ties is not None and target.ties.monitors:
        target.ties.monitors.pop(ref, None)
    if ref._watcher.ties is not None and ref._watcher.ties.watching:
        ref._watcher.ties.watching.pop(ref, None)


def send_exit(target: ProcessState, sender: ProcessState | None, reason: object) -> None:
    """What `exit(pid, reason)` does."""
    if is_reason(reason, "kill"):
        end(target, "killed")
    elif target is sender and not target.trap_exit:
        _stop(target, reason)
    else:
        _signal(target, sender, reason)
    if target is sender and not target.alive:
        raise Dropped


def send_shutdown(target: ProcessState) -> None:
    """What closing the runtime does to a process."""
    # A server that traps exits obeys only its parent, so this speaks in the parent's name.
    sender = target.ties.parent if target.graceful and target.ties is not None else None
    _signal(target, sender, "shutdown")


def ask_to_stop(server: ProcessState, reason: object) -> None:
    """Have a server finish the message in hand and stop. Its backlog does not delay that."""
    if server.stopping is None:
        server.stopping = Stopping(reason)
        server.scheduler.wake(server)


def end(state: ProcessState, reason: object) -> None:
    """Mark the process dead. It is buried between steps, so that no user code runs in here."""
    if not state.alive:
        return
    state.alive = False
    state.reason = reason
    state.parked = state.messages = state.front = state.skipped = None
    if state.name is not None:
        state.scheduler.names.remove(state.name)
    state.scheduler.dying.append(state)


def finish(state: ProcessState, result: object) -> None:
    """The process has returned `result`."""
    state.coroutine, state.result = None, result
    if not state.alive or state.name is not None or (state.ties and state.ties.reach_others()):
        end(state, "normal")
        return
    # With nothing to unwind and nobody to tell, this is all that `end` and `bury` would do.
    state.reason, state.alive = "normal", False
    state.messages = state.front = state.skipped = state.ties = None
    state.last_message = NO_MESSAGE
    del state.scheduler.processes[state], state.pid


def bury(state: ProcessState) -> None:
    """Unwind a dead process, then tell everyone who depends on it."""
    coroutine, state.coroutine = state.coroutine, None
    if coroutine is not None:
        state.context.run(discard, coroutine)
    state.scheduler.processes.pop(state, None)
    state.last_message = NO_MESSAGE
    ties, state.ties = state.ties, None
    if ties is not None:
        _cut_ties(state, ties)
    # The pid keeps this state; not the other way round, or freeing a result would wait for a
    # collection of cycles.
    del state.pid


def settle_dependent(state: ProcessState, reply: Owed, *, is_join: bool) -> None:
    """Answer a join or a call with the end of the process."""
    if is_join and is_reason(state.reason, "normal"):
        reply.succeed(state.result)
        return
    error = ProcessExited(f"{state.describe()} exited: {brief(state.reason)}", state.reason)
    if isinstance(state.reason, BaseException):
        error.__cause__ = state.reason
    reply.fail(error)


def report_crash(state: ProcessState, error: BaseException) -> None:
    """Log who crashed, on which message and why."""
    if not logger.isEnabledFor(logging.ERROR):
        return
    last = "none" if state.last_message is NO_MESSAGE else brief(state.last_message)
    logger.error(
        "Process %s crashed: %s; last message: %s; %d waiting",
        state.describe(),
        brief(error),
        last,
        mailbox.depth(state),
        exc_info=error,
    )


def brief(value: object) -> str:
    """A short repr on one line, with nothing in it that a terminal would act on."""
    try:
        text = _brief.repr(value)
    except BaseException:
        # This runs between steps, where an error would end the scheduler's thread.
        text = f"<{type(value).__name__}>"
    return text if text.isprintable() else repr(text)[1:-1]


def _cut_ties(state: ProcessState, ties: Ties) -> None:
    for ref in ties.watching or ():
        demonitor(ref)
    for other in ties.links:
        unlink(other, state)
        _signal(other, state, state.reason)
    for ref in ties.monitors or ():
        demonitor(ref)
        mailbox.deliver(ref._watcher, Down(ref, state.pid, state.reason))
    if ties.dependents:
        for reply, is_join in ties.dependents.items():
            settle_dependent(state, reply, is_join=is_join)
    for reply in ties.blocked or ():
        reply.succeed(None)  # A send to a dead process does nothing.


def _signal(target: ProcessState, sender: ProcessState | None, reason: object) -> None:
    if not target.trap_exit:
        if not is_reason(reason, "normal"):
            _stop(target, reason)
    elif target.graceful and sender is (target.ties.parent if target.ties else None):
        ask_to_stop(target, reason)
    else:
        mailbox.deliver(target, Exited(None if sender is None else sender.pid, reason))


def _stop(target: ProcessState, reason: object) -> None:
    if not target.graceful:
        end(target, reason)
    elif target.stopping is None and target.alive:
        target.stopping = Stopping(reason)
        if target is target.scheduler.current:
            raise target.stopping
        target.interrupt = target.stopping
        target.scheduler.wake(target)
