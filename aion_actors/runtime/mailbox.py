"""Putting messages in a mailbox, and taking them out selectively."""

from __future__ import annotations

import types
from collections import OrderedDict, deque
from typing import Any, get_origin

from aion_actors.model.errors import InvalidValue, MailboxFull
from aion_actors.runtime.state import NO_MESSAGE, RECEIVING, Match, Owed, ProcessState

_TYPE_MATCHES = (type, tuple, types.UnionType)


def depth(state: ProcessState) -> int:
    """How many messages wait in the mailbox."""
    return len(state.messages or ()) + len(state.front or ()) + len(state.skipped or ())


def deliver(state: ProcessState, message: object) -> None:
    """Add `message`, whatever the capacity."""
    if state.messages is not None:
        state.messages.append(message)
    elif state.alive:
        if state.parked is RECEIVING:
            state.front, state.parked = [message], None
            state.scheduler.ready.append(state)
        else:
            state.messages = [message]


def send(state: ProcessState, message: object) -> None:
    """Add `message`, or raise `MailboxFull`."""
    if state.capacity is not None and _is_full(state):
        raise MailboxFull(
            f"the mailbox of {state.describe()} holds its capacity of {state.capacity} messages; "
            "use `await ctx.send_wait(...)` to wait for room"
        )
    deliver(state, message)


def send_when_room(state: ProcessState, message: object, reply: Owed, *, acknowledge: bool) -> None:
    """Add `message` now or, in turn, once there is room; then settle `reply` if `acknowledge`."""
    if state.capacity is not None and _is_full(state):
        ties = state.tied()
        if ties.blocked is None:
            ties.blocked = OrderedDict()
        ties.blocked[reply] = (message, acknowledge)
        return
    deliver(state, message)
    if acknowledge:
        reply.succeed(None)


def withdraw(state: ProcessState, reply: Owed) -> None:
    """Forget whatever `reply` was waiting for from this process."""
    ties = state.ties
    if ties is not None:
        if ties.dependents:
            ties.dependents.pop(reply, None)
            # An emptied dict keeps its table, which is a seventh of an idle server.
            ties.dependents = ties.dependents or None
        if ties.blocked:
            ties.blocked.pop(reply, None)


def admit_blocked(state: ProcessState) -> None:
    """Let waiting senders in, now that a message has been taken."""
    blocked = state.ties.blocked if state.ties is not None else None
    while blocked and not _is_full(state):
        reply, (message, acknowledge) = blocked.popitem(last=False)
        deliver(state, message)
        if acknowledge:
            reply.succeed(None)


def take(state: ProcessState, match: Any, *, resumed: bool) -> Any:
    """Remove and return the oldest message that matches, or `NO_MESSAGE`.

    Messages that one type match has passed over are not looked at again by the same match, so a
    backlog costs one scan. A predicate can change its mind, so it is only spared that while
    `resumed` within one receive.
    """
    if match is None:
        if state.skipped:
            return _take_skipped(state, state.skipped, 0)
        front = state.front or turn_over(state)
        return front.pop() if front else NO_MESSAGE
    by_type = type(match) is type or _is_by_type(match)
    skipped = state.skipped
    if skipped and not (resumed or (by_type and match == state.skipped_by)):
        for index, message in enumerate(skipped):
            if isinstance(message, match) if by_type else match(message):
                return _take_skipped(state, skipped, index)
    # Should the predicate raise, what has been skipped so far is known of no match.
    state.skipped_by = None
    while front := state.front or turn_over(state):
        while front:
            if isinstance(front[-1], match) if by_type else match(front[-1]):
                state.skipped_by = match
                return front.pop()
            if state.skipped is None:
                state.skipped = deque()
            state.skipped.append(front.pop())
    state.skipped_by = match
    return NO_MESSAGE


def turn_over(state: ProcessState) -> list[Any] | None:
    """Make the messages that have arrived the `front`, which must be empty, and return it."""
    front = state.front = state.messages
    if front is not None:
        state.messages = None
        front.reverse()
    return front


def _take_skipped(state: ProcessState, skipped: deque[Any], index: int) -> Any:
    message = skipped[index]
    del skipped[index]
    if not skipped:
        state.skipped = None
    return message


def _is_by_type(match: Match) -> bool:
    """True for what `isinstance` takes and False for a predicate. Anything else is refused."""
    if type(match) is types.FunctionType:
        return False
    if isinstance(match, _TYPE_MATCHES):
        if isinstance(match, type) or _suits_isinstance(match):
            return True
    # The likes of `list[int]` can be called, but are not meant as predicates.
    elif callable(match) and get_origin(match) is None:
        return False
    raise InvalidValue(f"match must be a type, a tuple of types or a predicate, not {match!r}")


def _suits_isinstance(kinds: Any) -> bool:
    try:
        isinstance(NO_MESSAGE, kinds)
    except TypeError:
        return False
    return True


def _is_full(state: ProcessState) -> bool:
    return state.capacity is not None and depth(state) >= state.capacity
