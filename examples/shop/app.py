"""A shop whose orders outlive its workers. It needs the ``web`` extra. In this folder:

    uvicorn app:app --workers 3 --timeout-graceful-shutdown 3

    curl -X PUT localhost:8000/orders/1 --json '{"item": "lamp", "price": 40}'
    curl -X POST localhost:8000/orders/1/approval
    curl localhost:8000/orders/1

The dashboard is at http://localhost:8000/aion/. Every worker opens an engine and serves requests.
One of them runs the orders, and the log gives its process id: kill it, and another takes over.
Without the timeout, uvicorn would not stop while anybody was reading an event stream.
"""

import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from orders import Checkout, Order

import aion_actors as aion
from aion_actors.web import create_app

logging.basicConfig(level=logging.INFO, format="worker %(process)d: %(message)s")

STATUS_CODES = {
    aion.WorkflowNotFound: 404,
    aion.IdConflict: 409,
    aion.NotRunning: 409,
    aion.InvalidValue: 422,
}


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Not at import, since each worker needs an engine of its own.
    async with aion.Engine.from_config(Path(__file__).with_name("aion.toml")) as engine:
        app.state.engine = engine
        yield


async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS_CODES[type(error)])


app = FastAPI(lifespan=lifespan, exception_handlers=dict.fromkeys(STATUS_CODES, refuse))
# With no token, it serves loopback callers only.
app.mount("/aion", create_app(lambda: app.state.engine))


async def find_order(id: str) -> aion.AsyncRun[None]:
    return await app.state.engine.aio.get(f"order-{id}")


OrderRun = Annotated[aion.AsyncRun[None], Depends(find_order)]


@app.put("/orders/{id}", status_code=202)
async def place(id: str, order: Order) -> None:
    """The buyer chooses the id, so a request that is sent twice places one order."""
    await app.state.engine.aio.start(Checkout, order, id=f"order-{id}")


@app.post("/orders/{id}/approval", status_code=202)
async def approve(run: OrderRun) -> None:
    """The key makes this safe to repeat too, even once the order has shipped."""
    await run.signal("approve", key="approval")


@app.get("/orders/{id}")
async def show(run: OrderRun) -> dict[str, str | None]:
    # The status first: once that says the run has ended, the stage is its last.
    status = await run.status()
    try:
        return {"status": status, "stage": await run.query(Checkout.progress, allow_ended=True)}
    except aion.WorkflowStalled:
        # Its code has a bug, and can answer nothing until that is mended.
        return {"status": "stalled", "stage": None}
