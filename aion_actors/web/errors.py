"""The one form that every answer of JSON is written in, and the one that every error takes."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from aion_actors.model import errors
from aion_actors.model.failures import encode_failure
from aion_actors.model.logs import escape_traceback
from aion_actors.model.misfits import brief
from aion_actors.operations.forms import Json
from aion_actors.operations.json_values import dumps, stored_to_json

logger = logging.getLogger("aion_actors.web")
logger.addFilter(escape_traceback)

# An error takes the status of the nearest of its bases.
_STATUSES: dict[type[BaseException], int] = {
    errors.WorkflowNotFound: 404,
    errors.ScheduleNotFound: 404,
    errors.UnknownQuery: 404,
    errors.NotRunning: 409,
    errors.StillRunning: 409,
    errors.IdConflict: 409,
    errors.RetryRefused: 409,
    errors.ForkRefused: 409,
    errors.QueryFailed: 409,
    errors.WorkflowFailed: 409,
    errors.WorkflowStalled: 409,
    errors.Failure: 409,
    errors.PromiseClosed: 409,
    errors.PromiseNotFound: 404,
    errors.InvalidValue: 422,
    errors.TooManySignals: 429,
    errors.AionError: 500,
    errors.StoreDamaged: 500,
    errors.StoreError: 503,
    errors.NoEngine: 503,
    errors.Closed: 503,
    TimeoutError: 504,
}
# Not from `http.HTTPStatus`, whose phrases differ between versions of Python.
_HTTP_TYPES = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    413: "RequestTooLarge",
    415: "UnsupportedMediaType",
}
_MAX_MISFITS = 5


@dataclass
class Problem:
    """`type` is for programs, and `message` for people."""

    type: str
    message: str


@dataclass
class DetailedProblem(Problem):
    """A run or an update has gone wrong, and `details` says how.

    `WorkflowFailed` has `status` and `failure`, `WorkflowStalled` has `reason` and `traceback`, and
    `Failure` has `failure`. A failure has `type`, `message`, `attributes`, and a `traceback` if it
    was stored with one. Its `type` is plain `Failure` if the serving process has not imported its
    class; the history always has the name.
    """

    details: dict[str, Json]


@dataclass
class ErrorAnswer:
    error: DetailedProblem | Problem


def answer(form: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(form), status, headers, "application/json")


def error_answer(error: BaseException) -> Response:
    status, problem = explain(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return answer(ErrorAnswer(problem), status, headers)


def explain(error: BaseException) -> tuple[int, Problem]:
    """An error that nobody expected is logged, and its text is kept from the caller."""
    if isinstance(error, HTTPException):
        status = error.status_code
        return status, Problem(_HTTP_TYPES.get(status, "HttpError"), str(error.detail))
    if isinstance(error, RequestValidationError):
        error = errors.InvalidValue("; ".join(map(_misfit, error.errors()[:_MAX_MISFITS])))
    known = next((base for base in type(error).__mro__ if base in _STATUSES), None)
    if known is None:
        logger.error("a request failed unexpectedly", exc_info=error)
        return 500, Problem("InternalError", "the request failed; the server's log says why")
    return _STATUSES[known], _problem(error)


def _problem(error: BaseException) -> Problem:
    name, message = type(error).__name__, str(error)
    if isinstance(error, errors.Failure):
        # A user's class may have the name of one of ours.
        return DetailedProblem("Failure", message, {"failure": _failure(error)})
    if isinstance(error, errors.WorkflowFailed):
        details = {"status": error.status, "failure": _failure(error.failure)}
        return DetailedProblem(name, message, details)
    if isinstance(error, errors.WorkflowStalled):
        details = {"reason": error.reason, "traceback": error.traceback}
        return DetailedProblem(name, message, details)
    return Problem(name, message or name)


def _failure(failure: BaseException | None) -> Json:
    return None if failure is None else stored_to_json(encode_failure(failure))


def _misfit(error: Mapping[str, Any]) -> str:
    place, *path = error["loc"]
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if not path:
        return "the body must be a JSON object"
    key = "".join(f"[{each}]" if type(each) is int else f".{each}" for each in path)[1:]
    name = f"the key {brief(key)}" if place == "body" else f"the parameter {brief(path[0])}"
    if error["type"] == "missing":
        return f"{name} is required"
    wrong = error["msg"].partition(", unable")[0].replace("Input should", "must")
    return f"{name} {wrong}, not {brief(error['input'])}"
