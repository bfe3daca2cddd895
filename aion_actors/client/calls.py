"""Sending a query or an update, to a run or to an entity."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.client.query_types import result_reader
from aion_actors.model.calls import pack_unvalidated
from aion_actors.model.errors import InvalidValue
from aion_actors.model.failures import decode_failure
from aion_actors.model.limits import check_name
from aion_actors.model.signatures import Signature
from aion_actors.protocol import requests
from aion_actors.workflow.definition import Definition, stand_in

_MAX_REASON_CHARACTERS = 10_000


async def send_query(
    gateway: Gateway,
    workflow_id: str,
    handler: str | Callable[..., Any],
    args: tuple[Any, ...],
    deadline: Deadline,
    allow_ended: bool = False,
    run_id: str | None = None,
) -> Any:
    name = check_name(getattr(handler, "__name__", handler), "query name")
    input_data = pack_unvalidated(args, await gateway.limits(deadline))
    query = requests.Query(workflow_id, name, input_data, allow_ended, run_id)
    data, read = await gateway.ask(query, deadline)
    return (read or await result_reader(gateway, workflow_id, handler, data, deadline))(data)


async def send_update(
    gateway: Gateway,
    workflow_id: str,
    find_code: Callable[[], Definition | None],
    handler: str | Callable[..., Any],
    args: tuple[Any, ...],
    key: str | None,
    deadline: Deadline,
    entity: tuple[str, bytes] | None = None,
    run_id: str | None = None,
) -> Any:
    """`find_code` reads the store. If it finds none, it is the owner that checks the arguments."""
    limits, definition = await gateway.prepare(find_code, deadline)
    name = check_name(getattr(handler, "__name__", handler), "update name")
    if definition is not None:
        signature = definition.update(name)
    elif callable(handler):
        signature = Signature(handler, f"update {name}", skip=2)
    else:
        signature = stand_in(name).signature
    waits, checked = entity is None or name == "handle_call", definition is not None
    input_data = signature.pack(args, {}, limits)
    to_create = entity and (*entity, 0 if definition is None else definition.version)
    request = requests.Update(
        workflow_id, name, input_data, checked_key(key), waits, to_create, checked, run_id=run_id
    )
    outcome = await gateway.ask(request, deadline)
    if not waits:
        return None
    failed, data = outcome
    if failed:
        raise decode_failure(data, strict=False)
    return signature.read_result(data)


def checked_reason(reason: str | None) -> str | None:
    if reason is not None and (not isinstance(reason, str) or len(reason) > _MAX_REASON_CHARACTERS):
        raise InvalidValue(f"reason must be a str of up to {_MAX_REASON_CHARACTERS} characters")
    return reason


def checked_key(key: str | None) -> str | None:
    return None if key is None else check_name(key, "a deduplication key")
