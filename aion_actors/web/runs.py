"""The routes of runs. A function's name is its operation's id, and its docstring is published."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends, Query, Request, Response

from aion_actors.operations.filters import Filters
from aion_actors.operations.forms import EventPage, RunCount, RunDetails, RunPage, RunSummary
from aion_actors.operations.listing import MAX_PAGE
from aion_actors.web import bodies
from aion_actors.web.errors import answer
from aion_actors.web.routing import CheckedId, Id, MaxValueBytes, Ops, api_router, attended

router = api_router("runs")

Moment = Annotated[str | None, Query(description="ISO 8601, or a duration before now: `2h`.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]


async def _filters(
    type: str | None = None,
    version: int | None = None,
    status: Annotated[tuple[str, ...], Query(description="Repeat it, or use commas.")] = (),
    where: Annotated[
        tuple[str, ...], Query(description="`name=value`, `name~item` or `name>=10`.")
    ] = (),
    started_after: Moment = None,
    started_before: Moment = None,
    parent: Annotated[str | None, Query(description="The parent's workflow id.")] = None,
    queue: str | None = None,
) -> Filters:
    return Filters(type, version, status, where, started_after, started_before, parent, queue)


Wanted = Annotated[Filters, Depends(_filters)]


@router.get("/runs", response_model=RunPage)
async def list_runs(
    ops: Ops, filters: Wanted, limit: Limit = 50, cursor: str | None = None
) -> Response:
    """The runs that pass the filters, newest first. `cursor` is an earlier page's `next`."""
    return answer(await ops.runs.list(filters, limit, cursor))


@router.get("/count", response_model=bodies.Count)
async def count_runs(request: Request, ops: Ops, filters: Wanted) -> Response:
    """How many runs pass the filters."""
    return answer(bodies.Count(await attended(request, ops.runs.count(filters))))


@router.get("/counts", response_model=list[RunCount])
async def count_runs_by_type_and_status(ops: Ops) -> Response:
    """A count for each type and status. In a large store it may be some seconds old."""
    return answer(await ops.overview.counts())


@router.post("/runs", response_model=RunSummary)
async def start_run(ops: Ops, body: bodies.Start) -> Response:
    """Start a run, durably. With an id, the request can be repeated safely.

    The answer is the run that takes the call. The keys are the options of `Engine.start`.
    """
    options, signal = dict(body), body.signal
    options["signal"] = signal and (signal.name, signal.payload, signal.key)
    return answer(await ops.runs.start(**options))


@router.get("/runs/{id}", response_model=RunDetails)
async def describe_run(ops: Ops, id: Id, max_value_bytes: MaxValueBytes = None) -> Response:
    """Where the run stands, what it waits for, and why if it is stuck."""
    return answer(await ops.runs.describe(id, max_value_bytes))


@router.delete("/runs/{id}", status_code=204)
async def delete_run(ops: Ops, id: CheckedId) -> Response:
    """Remove all that is stored of an id that has ended."""
    await ops.runs.delete(id)
    return Response(status_code=204)


@router.get("/runs/{id}/history", response_model=EventPage)
async def get_history(
    ops: Ops,
    id: Id,
    run_id: str | None = None,
    from_seq: int = 1,
    limit: Limit = MAX_PAGE,
    max_value_bytes: MaxValueBytes = None,
) -> Response:
    """A page of the events of the current run, or of an earlier one."""
    page = await ops.histories.page(
        id, run_id, from_seq=from_seq, limit=limit, max_value_bytes=max_value_bytes
    )
    return answer(page)


@router.get("/runs/{id}/result", response_model=bodies.Result)
async def get_result(
    request: Request,
    ops: Ops,
    id: Id,
    timeout: Annotated[str, Query(description="Seconds, or a duration such as `5m`.")] = str(
        bodies.DEFAULT_WAIT_SECONDS
    ),
    run_id: Annotated[str | None, Query(description="The one that a start answered with.")] = None,
) -> Response:
    """Wait for the result, through any continue-as-new.

    After a start with `reuse` or `debounce`, give the `run_id` that it answered with.
    """
    return answer(bodies.Result(await attended(request, ops.runs.result(id, timeout, run_id))))


@router.post("/runs/{id}/signals", status_code=204)
async def signal_run(ops: Ops, id: CheckedId, body: bodies.Signal) -> Response:
    """Deliver a signal, durably."""
    await ops.runs.signal(id, body.name, body.payload, body.key, body.hold)
    return Response(status_code=204)


@router.post("/runs/{id}/queries", response_model=bodies.Result)
async def query_run(request: Request, ops: Ops, id: Id, body: bodies.Query) -> Response:
    """Ask the run about its state. Nothing is recorded."""
    ask = ops.runs.query(
        id, body.name, body.args, timeout=body.timeout, allow_ended=body.allow_ended
    )
    return answer(bodies.Result(await attended(request, ask)))


@router.post("/runs/{id}/updates", response_model=bodies.Result)
async def update_run(request: Request, ops: Ops, id: CheckedId, body: bodies.Update) -> Response:
    """Call an update handler, and wait for its value. One that times out is still handled.

    Repeating it with the same `key` gets its outcome. One that its validator refuses is not
    recorded: the answer is 409 if the validator raised a `Failure`, and otherwise 422.

    An entity is the run `Account/ann`, and a message is the one argument of the update
    `handle_call` or `handle_cast`. Both wait until it is handled. An entity that has had no message
    yet is `WorkflowNotFound`: only code can create one.
    """
    call = ops.runs.update(id, body.name, body.args, key=body.key, timeout=body.timeout)
    return answer(bodies.Result(await attended(request, call)))


@router.post("/runs/{id}/cancel", response_model=RunSummary)
async def cancel_run(ops: Ops, id: CheckedId, body: bodies.Reason | None = None) -> Response:
    """Let the run clean up and end."""
    return answer(await ops.runs.cancel(id, body.reason if body else None))


@router.post("/runs/{id}/terminate", response_model=RunSummary)
async def terminate_run(ops: Ops, id: CheckedId, body: bodies.Reason | None = None) -> Response:
    """End the run at once, without running its code."""
    return answer(await ops.runs.terminate(id, body.reason if body else None))


@router.post("/runs/{id}/pause", response_model=RunSummary)
async def pause_run(ops: Ops, id: CheckedId) -> Response:
    """Run none of its code until it is resumed."""
    return answer(await ops.runs.pause(id))


@router.post("/runs/{id}/resume", response_model=RunSummary)
async def resume_run(ops: Ops, id: CheckedId) -> Response:
    """Let a paused run go on."""
    return answer(await ops.runs.resume(id))


@router.post("/runs/{id}/retry", response_model=RunSummary)
async def retry_run(ops: Ops, id: CheckedId, body: bodies.Retry | None = None) -> Response:
    """Revive a stalled run, or follow a failed one with a run that inherits its work."""
    return answer(await ops.runs.retry(id, body.from_seq if body else None))


@router.post("/runs/{id}/fork", response_model=RunSummary)
async def fork_run(ops: Ops, id: CheckedId, body: bodies.Fork | None = None) -> Response:
    """Start a new id that inherits the run's steps, and answer with it. The run is untouched."""
    body = body or bodies.Fork(from_seq=None, id=None)
    return answer(await ops.runs.fork(id, body.from_seq, body.id))


@router.post("/runs/{id}/discard", response_model=RunSummary)
async def discard_message(ops: Ops, id: CheckedId, body: bodies.Discard) -> Response:
    """Give up an update or a signal that the run lists as `unhandled`."""
    return answer(await ops.runs.discard(id, body.seq))
