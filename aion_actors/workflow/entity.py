"""Entities: durable servers, addressed by key."""

from __future__ import annotations

import asyncio
import functools
import logging
import reprlib
import uuid
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

from aion_actors.history.run_history import UPDATES, Queued
from aion_actors.model import events
from aion_actors.model.calls import pack_call
from aion_actors.model.cancellation import outcome_of
from aion_actors.model.codec import encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.intake import intake_of
from aion_actors.model.limits import check_name
from aion_actors.model.signatures import Signature
from aion_actors.model.value_tree import load
from aion_actors.nif import select, signal
from aion_actors.nif.context import Source
from aion_actors.runtime.exits import brief
from aion_actors.runtime.hooks import QUERY_MARK, UPDATE_MARK, check_hooks
from aion_actors.workflow import handles, snapshots, updates
from aion_actors.workflow.context import Context
from aion_actors.workflow.definition import Definition, define_class, definition_of, gives_coroutine
from aion_actors.workflow.entity_ref import EntityBase, not_an_entity
from aion_actors.workflow.namespaces import defining_namespace

logger = logging.getLogger("aion_actors")

FAILED_UNHEARD = "Entity %r failed %s: %s"
"""What is logged for a message that has no caller to tell. ``aion bench`` looks out for it."""

Key = str | int | uuid.UUID

_HOOKS = {
    "init": "ctx",
    "handle_call": "ctx, message",
    "handle_cast": "ctx, message",
    "handle_info": "ctx, name, payload",
}


def address(code: object, key: Key) -> tuple[Definition, str, bytes]:
    """The definition, the workflow id and the stored key of an entity."""
    if not (isinstance(code, type) and issubclass(code, Entity) and code._aion_definition):
        raise not_an_entity(code)
    definition = definition_of(code, entity=True)
    return definition, *id_and_key(definition.name, key)


def id_and_key(entity_type: str, key: Key) -> tuple[str, bytes]:
    if type(key) not in (str, int, uuid.UUID) or key == "":
        raise InvalidValue(f"an entity's key is a str, an int or a UUID, not {reprlib.repr(key)}")
    return check_name(f"{entity_type}/{key}", "an entity's id"), encode(key)


class Entity(EntityBase):
    """Base of entities: durable objects that have a key and a state, and handle messages in turn.

    Define `handle_call`, `handle_cast` or both, and list the class in the engine's ``workflows``.
    It takes ``name`` and ``version`` as a `Workflow` does. The first message creates the entity.
    Its handlers are workflow code, and the next message waits until the handler has returned. A
    `query` does not wait, and sees the state as the handler has left it so far.

    A `Failure` or ``TimeoutError`` from a handler puts back the state from before that message, but
    does not undo activities or writes to streams. Any other exception stalls the entity with its
    messages kept, until the code is fixed or the message is discarded.

    After about 200 events, the entity takes a snapshot between two messages: it continues as new
    with its state, and its earlier events are dropped. It then takes the version that new runs
    take, and needs its present version loaded until then. A snapshot is put off while a task,
    activity or timer that a handler left behind is open, so give endless work to a child workflow.

    Attributes:
        key: The ``str``, ``int`` or ``UUID`` that the entity was addressed by.
        state: All that the entity keeps. Setting any other attribute stalls it. Annotate this on
            the class, as it is rebuilt by that type. It begins as a copy of the class's value, or
            else as None. It is encoded after every message, so keep it small.
    """

    _aion_definition: ClassVar[Definition | None] = None
    _aion_address = staticmethod(address)

    key: Any
    state: Any

    def __init_subclass__(cls, *, name: str | None = None, version: int = 1) -> None:
        super().__init_subclass__()
        namespace = defining_namespace()
        own = [each for each in _HOOKS if getattr(cls, each) is not getattr(Entity, each)]
        handlers = {
            each: Signature(getattr(cls, each), each, skip=2, namespace=namespace)
            for each in own
            if each in ("handle_call", "handle_cast")
        }
        check_hooks(cls, "an Entity", _HOOKS, (QUERY_MARK, UPDATE_MARK), is_base=not handlers)
        for each in own:
            if not gives_coroutine(getattr(cls, each)):
                raise InvalidValue(f"{cls.__name__}.{each} must be an async def")
        # One with no handlers is a base class for others.
        cls._aion_definition = None
        if not handlers:
            return
        state = snapshots.KeptAttribute(cls, "state", namespace)
        signals = (
            Signature(cls.handle_info, "handle_info", 3, namespace)
            if "handle_info" in own
            else None
        )

        async def life(self: Entity, ctx: Context, *args: Any) -> None:
            await _Life(self, ctx, handlers, signals, state).live(*args)

        definition = define_class(cls, _input, name, version, None, namespace, handlers)
        cls._aion_definition = attrs.evolve(definition, function=life, takes_snapshots=True)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "state":
            raise AttributeError(
                f"{type(self).__name__} cannot set self.{name}: only self.state is kept in an "
                "entity's snapshots, so put it there"
            )
        super().__setattr__(name, value)

    async def init(self, ctx: Context) -> None:
        """Set ``self.state``. This runs once, before the first message, and may use ``ctx``.

        A `Failure` from here ends the entity, and messages get `NotRunning` until it is deleted.
        """

    async def handle_call(self, ctx: Context, message: Any) -> Any:
        """Return the answer to ``message``, using ``ctx``. A `Failure` goes to the caller."""
        raise NotImplementedError

    async def handle_cast(self, ctx: Context, message: Any) -> Any:
        """Act on ``message``, using ``ctx``. Its sender does not wait, so a `Failure` is logged."""
        raise NotImplementedError

    async def handle_info(self, ctx: Context, name: str, payload: Any) -> Any:
        """Act on the signal ``name``, sent to the entity's workflow id, using ``ctx``.

        Signals and messages are handled in one order. A ``payload`` that does not fit its
        annotation is set aside, and a `Failure` is logged. A signal does not create an entity.
        """
        raise NotImplementedError


async def _input(self: Entity, ctx: Context, key: Any, snapshot: bytes | None) -> None:
    """The arguments of an entity's run. Only in format 1 is its snapshot among them."""


class _Life:
    """One run of an entity. `signals` is the signature of its `handle_info`, if it has one."""

    def __init__(
        self,
        entity: Entity,
        ctx: Context,
        handlers: Mapping[str, Signature],
        signals: Signature | None,
        state: snapshots.KeptAttribute,
    ) -> None:
        self._entity, self._ctx, self._process = entity, ctx, ctx._process
        self._handlers, self._signals, self._state = handlers, signals, state
        # What it waits for besides messages.
        self._other: Source | None = None

    async def live(self, start: events.WorkflowStarted, key: Any, stored: bytes | None) -> None:
        entity, ctx, process, limits = (
            self._entity,
            self._ctx,
            self._process,
            self._ctx._host.limits,
        )
        object.__setattr__(entity, "key", key)
        if start.snapshot_data:
            stored = snapshots.stored_form(load(start.snapshot_data)["state"])
        elif not stored:
            # Empty: begin with the class's value. A history with None here began with None.
            entity.state = None if stored is None else getattr(entity, "state", None)
            await entity.init(ctx)
            stored = encode(entity.state, limits)
        self._state.restore(entity, process, stored)
        self._watch_signals()
        while True:
            has_tasks, callbacks = len(process.branches) > 1, self._callbacks_run()
            taken = await self._next()
            if has_tasks or self._callbacks_run() != callbacks:
                # They, or the loop's callbacks, may have changed the state since the last message.
                stored = encode(entity.state, limits)
            if taken is not None and await self._handle(*taken) is not None:
                self._state.restore(entity, process, stored)
            else:
                stored = encode(entity.state, limits)
            if taken is None or snapshots.is_due(ctx):
                # A state that cannot be read back must stall it while there is history to replay.
                self._state.restore(entity, process, stored)
                snapshots.take(ctx, pack_call((key, b""), {}), {"state": load(stored)})

    def _callbacks_run(self) -> int:
        return 0 if self._process.loop is None else int(self._process.loop.callbacks_run)

    def _watch_signals(self) -> None:
        """A run that began with no `handle_info` must replay so, and ends as soon as it can."""
        if self._signals is None:
            return
        if self._ctx.patched("aion.handle-info"):
            self._other = select.AnySignal(self._process)
        else:
            self._other = snapshots.Due(self._process, lambda: snapshots.is_due(self._ctx, None, 0))

    async def _next(self) -> tuple[Queued, Any] | None:
        """Return the oldest message or signal, with its payload; or None, to take a snapshot."""
        process, other = self._process, self._other
        while True:
            wish = signal.Receive(process, UPDATES, intake_of(Any))
            if other is None or self._signals is None:
                return await handles.Receipt[Any](process, wish), None
            first = await handles.earliest_of(process, [wish, other])
            if isinstance(other, snapshots.Due) and other.poll(process) is not None:
                return None
            if isinstance(first, select.AnySignal):
                wish = signal.Receive(process, first.name, self._signals.first_intake)
                if not wish.confirm(process):
                    continue
            return wish.first(process), wish.take(process)[1]

    async def _handle(self, message: Queued, payload: Any) -> BaseException | None:
        """Return the outcome that the handler raised, if it raised one."""
        ctx, process, failure = self._ctx, self._process, None
        if isinstance(message, events.UpdateRequested):
            handler = functools.partial(getattr(self._entity, message.name), ctx)
            signature = self._handlers.get(message.name)
            failure = await updates.handle(process, message, handler, signature, ctx._host.limits)
            what = "a cast" if message.name == "handle_cast" else None
        else:
            what = f"the signal {message.name!r}"
            try:
                await self._entity.handle_info(ctx, message.name, payload)
            except BaseException as error:
                failure = outcome_of(error)
                is_cancelled = process.main is not None and process.main.cancels
                if failure is None or (
                    isinstance(failure, asyncio.CancelledError) and is_cancelled
                ):
                    raise
        if failure is not None and what is not None and process.live:
            logger.warning(FAILED_UNHEARD, ctx.workflow_id, what, brief(failure))
        return failure
