"""The messages in the updates of a LangGraph state: their ids, and their room in history."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.types import Command, Overwrite

from aion_actors.model.record_classes import layout_of
from aion_actors.workflow.context import Context

_ROOT = "__root__"


def with_ids(update: Any, graph: Any, ctx: Context) -> Any:
    """Give its messages the ids that `add_messages` would otherwise draw anew at each replay."""

    def stamp(channel: object, value: Any) -> Any:
        if isinstance(value, Overwrite):
            return Overwrite(stamp(channel, value.value))
        if isinstance(value, list):
            return [stamp(channel, each) for each in value]
        if value is not None and _makes_messages(channel):
            (value,) = convert_to_messages([value])
        if isinstance(value, BaseMessage) and value.id is None:
            return value.model_copy(update={"id": str(ctx.uuid())})
        return value

    def stamp_if_needed(key: str, value: Any) -> Any:
        channel = graph.channels.get(key)
        is_needed = isinstance(channel, DeltaChannel) or _makes_messages(channel)
        return stamp(channel, value) if is_needed else value

    if _ROOT in graph.channels and not isinstance(update, Command):
        return stamp_if_needed(_ROOT, update)
    return _map_values(update, stamp_if_needed)


def _makes_messages(channel: object) -> bool:
    if isinstance(channel, BinaryOperatorAggregate):
        return _converts(channel.operator, is_batched=False)
    if isinstance(channel, DeltaChannel):
        return _converts(channel.reducer, is_batched=True)
    return isinstance(channel, TranscriptChannel)


@functools.lru_cache(maxsize=256)
def _converts(reducer: Callable[..., Any], *, is_batched: bool) -> bool:
    """Only trying it shows whether a user's reducer calls `add_messages`."""
    update = [("user", "")]
    try:
        return isinstance(reducer([], [update] if is_batched else update)[0], BaseMessage)
    except Exception:
        return False


@dataclasses.dataclass
class Continued:
    """Stands for the messages that a node was given under the same key, followed by these."""

    rest: list[Any]


def shortened(update: Any, state: Any) -> Any:
    """Many nodes return the whole conversation, which would make history quadratic."""

    def shorten(key: str, value: Any) -> Any:
        given = _value_in(state, key)
        if not (isinstance(value, list) and isinstance(given, list) and given):
            return value
        is_same = (
            isinstance(a, BaseMessage) and a == b for a, b in zip(given, value, strict=False)
        )
        is_continued = len(value) >= len(given) and all(is_same)
        return Continued(value[len(given) :]) if is_continued else value

    return _map_values(update, shorten)


def lengthened(update: Any, state: Any) -> Any:
    """The inverse of `shortened`."""

    def lengthen(key: str, value: Any) -> Any:
        return _value_in(state, key) + value.rest if isinstance(value, Continued) else value

    return _map_values(update, lengthen)


def _value_in(state: Any, key: str) -> Any:
    return state.get(key) if isinstance(state, dict) else getattr(state, key, None)


def _map_values(update: Any, function: Callable[[str, Any], Any]) -> Any:
    """Apply `function` to each key and value of an update, in any form that a node can return."""
    if isinstance(update, dict):
        return {key: function(key, value) for key, value in update.items()}
    if isinstance(update, Command):
        return dataclasses.replace(update, update=_map_values(update.update, function))
    if type(update) is tuple and len(update) == 2 and isinstance(update[0], str):
        return update[0], function(*update)
    if type(update) in (list, tuple):
        return type(update)(_map_values(each, function) for each in update)
    cls: Any = type(update)
    if (layout := layout_of(cls)) and not isinstance(update, tuple):
        update = copy.copy(update)
        for key, value in layout.take_apart(update).data.items():
            if (new := function(key, value)) is not value:
                object.__setattr__(update, key, new)
    return update
