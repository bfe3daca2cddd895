"""An entity, as another workflow reaches it."""

from __future__ import annotations

from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
)

from aion_actors.model.codec import decode
from aion_actors.model.errors import InvalidValue
from aion_actors.nif import (
    update,
)
from aion_actors.workflow import handles
from aion_actors.workflow.definition import (
    Definition,
)
from aion_actors.workflow.handles import Awaited, started

if TYPE_CHECKING:
    pass

from aion_actors.workflow.recorder import Recorder


class EntityBase:
    """What a context needs of an `Entity` class: the definition, id and stored key for a key."""

    _aion_address: ClassVar[Callable[..., tuple[Definition, str, bytes]]]


class EntityRef:
    """An entity, as a workflow or another entity sees it. `Context.entity` returns one.

    Each message is delivered exactly once and in order, so none takes a key. Awaiting a message
    that was refused raises `NotRunning` or `TooManySignals`, and a refused cast is also logged.

    An entity's call to itself is refused. Two entities that call each other at the same time wait
    for ever, so cast in one direction or use `Context.timeout`. About ten seconds after calls or
    joins have closed such a circle, a warning names the runs in it.

    Attributes:
        id: The entity's workflow id.
    """

    def __init__(self, ctx: Recorder, definition: Definition, id: str, key_data: bytes) -> None:
        self.id = id
        self._ctx = ctx
        self._definition = definition
        self._key_data = key_data

    def call(self, message: Any) -> Awaited[Any]:
        """Send ``message`` to `Entity.handle_call` now. Await this for the answer or `Failure`."""
        return self._send("handle_call", message)

    def cast(self, message: Any) -> Awaited[None]:
        """Send ``message`` to `Entity.handle_cast` now. Await this to know that it is accepted."""
        return self._send("handle_cast", message)

    def _send(self, handler: str, message: Any) -> Awaited[Any]:
        process, definition = self._ctx._process, self._definition
        signature = definition.update(handler)
        data = self._ctx._pack(signature, handler, (message,), {})
        self._ctx._routed(definition, None, "reach an entity")
        origin = (signature, message)
        outcome = update.send(
            process, self.id, definition.name, self._key_data, handler, data, origin
        )
        read = signature.read_result if handler == "handle_call" else decode
        return handles.EntityAnswer(process, started(process, outcome), read)


def not_an_entity(value: object) -> InvalidValue:
    return InvalidValue(
        f"{value!r} is not a subclass of aion.Entity that has a handle_call or a handle_cast"
    )
