"""The routes by which a worker in any language takes attempts and reports on them.

The engine trusts what reaches it through the store, so all that a worker sends is checked here.
"""

from __future__ import annotations

import asyncio
import contextlib

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from aion_actors.client.gateway import Deadline
from aion_actors.client.work import AsyncWork
from aion_actors.model.errors import AionError, Closed, NoEngine
from aion_actors.protocol.leases import Offer, Report, Task
from aion_actors.web.errors import answer
from aion_actors.web.routing import Ops, api_router, attended
from aion_actors.web.work_forms import Reports, Take, Tasks, Wanted, task_form

router = api_router("work")

# It is less than a server that is stopping gives to a request.
_HAND_BACK_SECONDS = 0.75


@router.post("/work/take", response_model=Tasks)
async def take_work(request: Request, ops: Ops, body: Take) -> Response:
    """Lease up to `room` attempts, and wait up to `wait` seconds for the first.

    The list is empty if none came in time, and the answer is 503 if no engine is up. A take ends
    the wait of the same worker's earlier one. If the connection closes during the wait, the
    attempts go to another worker at once; if the answer is lost later, when their leases run out.

    The answer has no limit in bytes, and its leases run while it is sent. For arguments of many
    megabytes, keep `concurrency` low or raise `worker_lease`, or attempts run twice.
    """
    work = AsyncWork(ops.verbs._gateway)
    offer = Offer(body.name, list(dict.fromkeys(body.queues)), body.activities, body.concurrency)
    taking = asyncio.create_task(work.take(offer, body.room, body.wait))
    try:
        await attended(request, asyncio.wait([taking]))
    except (ClientDisconnect, Closed):
        with contextlib.suppress(AionError, TimeoutError):
            await asyncio.wait_for(_hand_back(work, offer, taking), _HAND_BACK_SECONDS)
        raise
    finally:
        taking.cancel()
        await asyncio.gather(taking, return_exceptions=True)
    if (tasks := taking.result()) is None:
        raise NoEngine("no engine is running")
    # Large arguments take seconds to write, and the leases of other workers need this loop.
    return await asyncio.to_thread(_answer_with, tasks, request.app.state.max_request_bytes)


@router.post("/work/report", response_model=Wanted)
async def report_work(request: Request, ops: Ops, body: Reports) -> Response:
    """Renew leases, and give heartbeats, writes and outcomes. It is safe to repeat.

    A result, an error, a heartbeat's details and a stream's item must each fit in
    `max_request_bytes`, and a proxy must allow bodies of that size. The Python worker fails an
    activity whose value does not fit, with no retry.
    """
    gateway = ops.verbs._gateway
    deadline = Deadline(body.timeout)
    limits = await attended(request, gateway.limits(deadline))
    reports = [each.read(limits) for each in body.reports]
    reporting = AsyncWork(gateway).report(body.queues, reports, deadline.left or 0)
    return answer(Wanted(await attended(request, reporting)))


def _answer_with(tasks: list[Task], max_request_bytes: int) -> Response:
    return answer(Tasks([task_form(each, max_request_bytes) for each in tasks]))


async def _hand_back(
    work: AsyncWork, offer: Offer, taking: asyncio.Task[list[Task] | None]
) -> None:
    """End a take that nobody will hear, so that no attempt has to wait for its lease to run out."""
    await work.take(offer._replace(concurrency=0), 0, 0)
    reports = [
        Report(each.workflow_id, each.ticket, began=False, outcome=("returned", None))
        for each in await taking or ()
    ]
    await work.report(offer.queues, reports, _HAND_BACK_SECONDS)
