"""What the routes have in common: how they read a request, and what they are handed."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from datetime import datetime
from typing import Annotated, Any, TypeVar, get_origin

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import AwareDatetime

from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue, WorkflowNotFound
from aion_actors.model.misfits import brief
from aion_actors.model.value_json import parse_json
from aion_actors.operations.verbs import Operations
from aion_actors.web.errors import ErrorAnswer
from aion_actors.web.waits import Waits

T = TypeVar("T")

ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorAnswer, "description": "The request was refused."},
    "5XX": {"model": ErrorAnswer, "description": "No answer can be given now."},
}


class _ExactRequest(Request):
    form_of_body: Any = None

    async def json(self) -> Any:
        return self.form_of_body


class StrictRoute(APIRoute):
    """Refuses what it would otherwise ignore or misread, such as a mistyped filter."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, repeatable = super().get_route_handler(), _parameters(self.dependant)
        takes_body = bool(self.dependant.body_params)

        async def handle_strictly(given: Request) -> Response:
            request = _ExactRequest(given.scope, given.receive)
            _check_parameters(request, repeatable)
            if body := await request.body():
                try:
                    request.form_of_body = parse_json(body)
                except InvalidValue as error:
                    raise HTTPException(400, f"the body cannot be read: {error}") from None
            if not takes_body and request.form_of_body not in (None, {}):
                raise InvalidValue(f"this route takes no body, not {brief(request.form_of_body)}")
            return await handle(request)

        return handle_strictly


def api_router(tag: str) -> APIRouter:
    return APIRouter(prefix="/api", tags=[tag], route_class=StrictRoute, responses=ERRORS)


async def attended(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` for only as long as somebody wants its answer."""
    waits: Waits = request.app.state.waits
    return await waits.attend(request.receive, work)


def _parameters(dependant: Dependant) -> dict[str, bool]:
    """Whether each of a route's query parameters may be repeated."""
    repeatable = {
        each.alias: get_origin(each.field_info.annotation) is tuple
        for each in dependant.query_params
    }
    for each in dependant.dependencies:
        repeatable |= _parameters(each)
    return repeatable


def _check_parameters(request: Request, repeatable: dict[str, bool]) -> None:
    for name in request.query_params:
        if name not in repeatable:
            raise InvalidValue(f"unknown parameter {brief(name)}; {nearest(name, repeatable)}")
        if not repeatable[name] and len(request.query_params.getlist(name)) > 1:
            raise InvalidValue(f"the parameter {brief(name)} can be given only once")


async def _operations(request: Request) -> Operations:
    operations: Operations = request.app.state.operations()
    return operations


def _named(key: str, in_path: str, in_query: str | None) -> str:
    if (in_path == "-") == (in_query is None):
        raise InvalidValue(f"give the {key} once: in the path, or as ?{key}= with - in the path")
    return in_path if in_query is None else in_query


async def _run_id(
    id: Annotated[str, Path(description="The workflow id, or `-` to give it as `?id=`.")],
    given: Annotated[str | None, Query(alias="id", description="Any id, even `a/b`.")] = None,
) -> str:
    return _named("id", id, given)


async def _name(
    name: Annotated[str, Path(description="The name, or `-` to give it as `?name=`.")],
    given: Annotated[str | None, Query(alias="name", description="Any name, even `a/b`.")] = None,
) -> str:
    return _named("name", name, given)


Ops = Annotated[Operations, Depends(_operations)]
Id = Annotated[str, Depends(_run_id)]
Name = Annotated[str, Depends(_name)]
MaxValueBytes = Annotated[
    int | None, Query(ge=0, description='A larger value is given as {"$omitted": its size}.')
]


async def _same_run(
    ops: Ops,
    id: Id,
    started_at: Annotated[
        AwareDatetime | None,
        Query(description="From the run's summary. Refuses an id that was deleted and used again."),
    ] = None,
) -> str:
    return await check_not_reused(ops, id, started_at)


async def check_not_reused(ops: Operations, id: str, started_at: datetime | None) -> str:
    """Return the id. A run id could not tell this, since each continue-as-new changes that."""
    if started_at is not None and (await ops.runs.get(id)).started_at != started_at:
        raise WorkflowNotFound(
            f"workflow {id!r} did not start at {started_at.isoformat()}: that run has been "
            "deleted, and another has its id. Nothing was changed"
        )
    return id


CheckedId = Annotated[str, Depends(_same_run)]
