"""Putting messages in a mailbox, and taking them out selectively."""

from __future__ import annotations

import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, get_origin

from aion_actors.model.errors import InvalidValue, MailboxFull
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.state import NO_MESSAGE, RECEIVING, Match, ProcessState

_TYPE_MATCHES = (type, tuple, types.UnionType)


def depth(state: ProcessState) -> int:
    """How many messages wait in the mailbox."""
    return len(state.messages or ()) + len(state.skipped or ())


def deliver(state: ProcessState, message: object, *, first: bool = False) -> None:
    """Add `message`, whatever the capacity: at the end, or ahead of all others if `first`."""
    if not state.alive:
        return
    if state.messages is None:
        state.messages = deque()
    if first:
        _forget_skipped(state)
        state.messages.appendleft(message)
    else:
        state.messages.append(message)
    if state.parked is RECEIVING:
        state.parked = None
        state.scheduler.ready.append(state)


def send(state: ProcessState, message: object) -> None:
    """Add `message`, or raise `MailboxFull`."""
    if _is_full(state):
        raise MailboxFull(
            f"the mailbox of {state.describe()} holds its capacity of {state.capacity} messages; "
            "use `await ctx.send_wait(...)` to wait for room"
        )
    deliver(state, message)


def send_when_room(
    state: ProcessState, message: object, reply: Reply[Any], *, acknowledge: bool
) -> None:
    """Add `message` now or, in turn, once there is room; then settle `reply` if `acknowledge`."""
    if _is_full(state):
        ties = state.tied()
        if ties.blocked is None:
            ties.blocked = OrderedDict()
        ties.blocked[reply] = (message, acknowledge)
        return
    deliver(state, message)
    if acknowledge:
        reply.succeed(None)


def withdraw(state: ProcessState, reply: Reply[Any]) -> None:
    """Forget whatever `reply` was waiting for from this process."""
    ties = state.ties
    if ties is not None:
        ties.dependents.pop(reply, None)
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


def take(state: ProcessState, match: Match | None, *, resumed: bool) -> Any:
    """Remove and return the oldest message that matches, or `NO_MESSAGE`.

    Messages that one type match has passed over are not looked at again by the same match, so a
    backlog costs one scan. A predicate can change its mind, so it is only spared that while
    `resumed` within one receive.
    """
    if state.skipped and not (
        resumed or (isinstance(match, _TYPE_MATCHES) and match == state.skipped_by)
    ):
        if match is None:
            return state.skipped.popleft()
        found = _take_skipped(state.skipped, _predicate(match))
        if found is not NO_MESSAGE:
            return found
    messages = state.messages
    if match is None:
        return messages.popleft() if messages else NO_MESSAGE
    matches = _predicate(match)
    # Should the predicate raise, what has been skipped so far is known of no match.
    state.skipped_by = None
    found = NO_MESSAGE
    while messages:
        if matches(messages[0]):
            found = messages.popleft()
            break
        if state.skipped is None:
            state.skipped = deque()
        state.skipped.append(messages.popleft())
    state.skipped_by = match
    return found


def _take_skipped(skipped: deque[Any], matches: Callable[[Any], object]) -> Any:
    for index, message in enumerate(skipped):
        if matches(message):
            del skipped[index]
            return message
    return NO_MESSAGE


def _forget_skipped(state: ProcessState) -> None:
    if state.skipped and state.messages is not None:
        state.messages.extendleft(reversed(state.skipped))
        state.skipped.clear()


def _predicate(match: Match) -> Callable[[Any], object]:
    if type(match) is types.FunctionType:
        return match
    if isinstance(match, _TYPE_MATCHES):
        kinds = match
        if isinstance(kinds, type) or _suits_isinstance(kinds):
            return lambda message: isinstance(message, kinds)
    # The likes of `list[int]` can be called, but are not meant as predicates.
    elif callable(match) and get_origin(match) is None:
        return match
    raise InvalidValue(f"match must be a type, a tuple of types or a predicate, not {match!r}")


def _suits_isinstance(kinds: Any) -> bool:
    try:
        isinstance(NO_MESSAGE, kinds)
    except TypeError:
        return False
    return True


def _is_full(state: ProcessState) -> bool:
    return state.capacity is not None and depth(state) >= state.capacity
