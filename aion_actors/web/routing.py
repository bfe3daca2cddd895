"""What the routes have in common: how they read a request, and what they are handed."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.model.misfits import brief
from aion_actors.operations.json_values import loads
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
        handle, known = super().get_route_handler(), _query_names(self.dependant)

        async def handle_strictly(given: Request) -> Response:
            request = _ExactRequest(given.scope, given.receive)
            for name in request.query_params:
                if name not in known:
                    raise InvalidValue(f"unknown parameter {brief(name)}; {nearest(name, known)}")
            if body := await request.body():
                try:
                    request.form_of_body = loads(body)
                except InvalidValue as error:
                    raise HTTPException(400, f"the body is {error}") from None
            return await handle(request)

        return handle_strictly


def api_router(tag: str) -> APIRouter:
    return APIRouter(prefix="/api", tags=[tag], route_class=StrictRoute, responses=ERRORS)


async def attended(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` for only as long as somebody wants its answer."""
    waits: Waits = request.app.state.waits
    return await waits.attend(request.receive, work)


def _query_names(dependant: Dependant) -> set[str]:
    own = {each.alias for each in dependant.query_params}
    return own.union(*map(_query_names, dependant.dependencies))


async def _operations(request: Request) -> Operations:
    operations: Operations = request.app.state.operations()
    return operations


def _named(request: Request, key: str, in_path: str) -> str:
    in_query = request.query_params.getlist(key)
    if len(in_query) != (1 if in_path == "-" else 0):
        raise InvalidValue(f"give the {key} once: in the path, or as ?{key}= with - in the path")
    return in_query[0] if in_query else in_path


async def _run_id(
    request: Request,
    id: Annotated[str, Path(description="The workflow id, or `-` to give it as `?id=`.")],
    given: Annotated[str | None, Query(alias="id", description="Any id, even `a/b`.")] = None,
) -> str:
    return _named(request, "id", id)


async def _schedule_name(
    request: Request,
    name: Annotated[str, Path(description="The name, or `-` to give it as `?name=`.")],
    given: Annotated[str | None, Query(alias="name", description="Any name, even `a/b`.")] = None,
) -> str:
    return _named(request, "name", name)


Ops = Annotated[Operations, Depends(_operations)]
Id = Annotated[str, Depends(_run_id)]
Name = Annotated[str, Depends(_schedule_name)]
MaxValueBytes = Annotated[
    int | None, Query(ge=0, description='A larger value is given as {"$omitted": its size}.')
]
