"""Snapshots, which keep the history of an entity, a state machine or a supervisor short.

A snapshot is a continue-as-new that the code does not see. The next run's start holds all that the
run had to remember, and the events before it are dropped.
"""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from aion_actors.model.calls import NO_LIMITS
from aion_actors.model.codec import encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import annotations_of
from aion_actors.model.shapes import reader
from aion_actors.nif import run
from aion_actors.nif.activity import ActivityStep
from aion_actors.nif.condition import Condition
from aion_actors.nif.context import RunContext, Source
from aion_actors.nif.promise import PromiseStep
from aion_actors.nif.timer import TimerStep
from aion_actors.runtime.coroutines import Dropped
from aion_actors.workflow.context import Context
from aion_actors.workflow.handles import cannot_rebuild

AFTER_EVENTS = 200


def is_due(ctx: Context, own_timer: Source | None = None, after_events: int = AFTER_EVENTS) -> bool:
    """Whether the history is long, and a snapshot would cancel nothing that is left running.

    The turn of a snapshot is never replayed, so this may depend on the code that is loaded.
    """
    process = ctx._process
    return (
        process.live
        and run.is_long(process, after_events)[1]
        and len(process.branches) == 1
        and not any(each.woken for each in process.mailbox if each is not process.main)
        and not any(
            isinstance(step, ActivityStep | TimerStep | PromiseStep) and step is not own_timer
            for step in process.steps.values()
        )
        and ctx._host.routed_for(ctx._definition).takes_snapshots
    )


class Due(Condition):
    """Settled once a snapshot is due. It is no wait of the user's, so `describe` leaves it out."""

    __slots__ = ()

    is_shown = False


def take(ctx: Context, input_data: bytes, remembered: dict[str, Any]) -> NoReturn:
    """A stored value goes into `remembered` as its tree, so that its secrets stay masked."""
    ctx._continue(input_data, encode(remembered, NO_LIMITS))


def stored_form(tree: object) -> bytes:
    """Return the bytes of a value that is part of a larger one."""
    return encode(tree, NO_LIMITS)


class KeptAttribute:
    """The one attribute of a class's instances that lasts from one snapshot to the next."""

    def __init__(self, cls: type, name: str, namespace: Mapping[str, Any] | None) -> None:
        self._cls, self._name, self._namespace = cls, name, namespace

    def restore(self, instance: object, process: RunContext, data: bytes) -> None:
        """Set it to a stored value, or else stall the run."""
        try:
            setattr(instance, self._name, self._read(data))
        except InvalidValue as error:
            process.halt(cannot_rebuild(f"its {self._name}", error))
            raise Dropped from None

    @functools.cached_property
    def _read(self) -> Callable[[bytes], Any]:
        return reader(annotation_of(self._cls, self._name, self._namespace))


def annotation_of(cls: type, name: str, namespace: Mapping[str, Any] | None) -> Any:
    """Resolve one annotation of a class, which may have others that cannot be resolved."""
    owner = next(each for each in cls.__mro__ if name in annotations_of(each))
    holder = type("holder", (), {"__module__": owner.__module__})
    holder.__annotations__ = {name: annotations_of(owner)[name]}
    nested = {key: value for key, value in vars(owner).items() if isinstance(value, type)}
    return typing.get_type_hints(holder, localns={**(namespace or {}), **nested})[name]
