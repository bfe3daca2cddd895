"""Entities: durable servers, addressed by key."""

from __future__ import annotations

import functools
import logging
import reprlib
import typing
import uuid
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from aion_actors.history.run_history import UPDATES
from aion_actors.model.codec import encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import annotations_of
from aion_actors.model.intake import intake_of
from aion_actors.model.limits import check_name
from aion_actors.model.shapes import reader
from aion_actors.model.signatures import Signature
from aion_actors.nif import run, signal
from aion_actors.nif.activity import ActivityStep
from aion_actors.nif.context import ProcessContext
from aion_actors.nif.timer import TimerStep
from aion_actors.runtime.coroutines import Dropped
from aion_actors.runtime.exits import brief
from aion_actors.workflow import handles, updates
from aion_actors.workflow.context import Context, EntityBase, not_an_entity
from aion_actors.workflow.definition import Definition, define_class, definition_of, gives_coroutine
from aion_actors.workflow.namespaces import defining_namespace

logger = logging.getLogger("aion_actors")

Key = str | int | uuid.UUID

_SNAPSHOT_AFTER_EVENTS = 200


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
    """The durable twin of a `Server`. Its first message creates it, and it handles one at a time.

    Annotate `state` on the class, and give it a value there or in `init`. No other attribute may
    be set.
    """

    _aion_definition: ClassVar[Definition | None] = None
    _aion_address = staticmethod(address)

    key: Any
    state: Any

    def __init_subclass__(cls, *, name: str | None = None, version: int = 1) -> None:
        super().__init_subclass__()
        namespace = defining_namespace()
        handlers = {}
        for method in ("init", "handle_call", "handle_cast"):
            function = getattr(cls, method)
            if not gives_coroutine(function):
                raise InvalidValue(f"{cls.__name__}.{method} must be an async def")
            if method != "init" and function is not getattr(Entity, method):
                handlers[method] = Signature(function, method, skip=2, namespace=namespace)
        read_state = functools.cache(lambda: _state_reader(cls, namespace))

        async def life(self: Entity, ctx: Context, key: Any, snapshot: bytes | None) -> None:
            await _live(self, ctx, handlers, read_state(), key, snapshot)

        # One with no handlers is a base class for others.
        cls._aion_definition = (
            define_class(cls, life, name, version, None, namespace, handlers) if handlers else None
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name != "state":
            raise AttributeError(
                f"{type(self).__name__} cannot set self.{name}: only self.state is kept in an "
                "entity's snapshots, so put it there"
            )
        super().__setattr__(name, value)

    async def init(self, ctx: Context) -> None:
        """Set `self.state`. This runs once, before the first message."""

    async def handle_call(self, ctx: Context, message: Any) -> Any:
        """Return the answer. A `Failure` goes to the caller, and puts the state back."""
        raise NotImplementedError

    async def handle_cast(self, ctx: Context, message: Any) -> Any:
        """Act on a message whose sender does not wait."""
        raise NotImplementedError


async def _live(
    entity: Entity,
    ctx: Context,
    handlers: Mapping[str, Signature],
    read_state: Callable[[bytes], Any],
    key: Any,
    snapshot: bytes | None,
) -> None:
    process, limits = ctx._process, ctx._host.limits
    object.__setattr__(entity, "key", key)
    if not snapshot:
        # Empty: begin with the class's value. A history with None here began with None.
        entity.state = None if snapshot is None else getattr(entity, "state", None)
        await entity.init(ctx)
        snapshot = encode(entity.state, limits)
    _restore(entity, process, read_state, snapshot)
    intake = intake_of(Any)
    while True:
        has_tasks = len(process.branches) > 1
        request = await handles.Receipt[Any](process, signal.Receive(process, UPDATES, intake))
        if has_tasks:
            # They may have changed the state since the last message.
            snapshot = encode(entity.state, limits)
        handler = functools.partial(getattr(entity, request.name), ctx)
        signature = handlers.get(request.name)
        failure = await updates.handle(process, request, handler, signature, limits)
        if failure is None:
            snapshot = encode(entity.state, limits)
        else:
            _restore(entity, process, read_state, snapshot)
            if request.name == "handle_cast" and process.live:
                logger.warning("Entity %r failed a cast: %s", ctx.workflow_id, brief(failure))
        if run.is_long(process, _SNAPSHOT_AFTER_EVENTS)[1] and _is_at_rest(process):
            # A state that cannot be read back must stall it while there is history to replay.
            _restore(entity, process, read_state, snapshot)
            ctx._continue(key, snapshot)


def _restore(
    entity: Entity, process: ProcessContext, read_state: Callable[[bytes], Any], snapshot: bytes
) -> None:
    try:
        entity.state = read_state(snapshot)
    except InvalidValue as error:
        process.halt(handles.cannot_rebuild("its state", error))
        raise Dropped from None


def _is_at_rest(process: ProcessContext) -> bool:
    """Whether a snapshot would cancel nothing that a handler has left running."""
    return len(process.branches) == 1 and not any(
        isinstance(step, ActivityStep | TimerStep) for step in process.steps.values()
    )


def _state_reader(cls: type, namespace: Mapping[str, Any] | None) -> Callable[[bytes], Any]:
    owner = next(each for each in cls.__mro__ if "state" in annotations_of(each))
    # On its own, since the class may have other annotations that cannot be resolved.
    holder = type("holder", (), {"__module__": owner.__module__})
    holder.__annotations__ = {"state": annotations_of(owner)["state"]}
    return reader(typing.get_type_hints(holder, localns=dict(namespace or {}))["state"])
