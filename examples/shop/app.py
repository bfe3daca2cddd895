"""A shop whose orders outlive its workers.

It needs the extras ``web``, ``sql`` and ``encryption``. In this folder:

    export AION_ENCRYPTION_KEYS=$(aion keygen)    # Keep it: the store opens only with this key.
    uvicorn app:app --workers 3 --timeout-graceful-shutdown 3

    curl -X PUT localhost:8000/orders/1 --json '{"item": "lamp", "price": 40, "address": "Main St"}'
    curl -X POST localhost:8000/orders/1/approval
    curl localhost:8000/orders/1

The dashboard is at http://localhost:8000/aion/. Every worker opens an engine and serves requests.
One of them runs the orders, and the log gives its process id: kill it, and another takes over.
Without the timeout, uvicorn would not stop while anybody was reading an event stream.
"""

import contextlib
import logging
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from models import OrderRow, create_tables, db, sql
from orders import Checkout, Order
from request_ids import add_request_id, request_id
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

import aion_actors as aion
from aion_actors.web import create_app

logging.basicConfig(level=logging.INFO, format="[%(request_id)s] worker %(process)d: %(message)s")
logging.root.handlers[0].addFilter(add_request_id)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    create_tables()
    # Not at import, since each worker needs an engine of its own.
    async with aion.Engine.from_config(Path(__file__).with_name("aion.toml")) as engine:
        app.state.engine = engine
        yield


async def note_request_id(
    x_request_id: Annotated[str | None, Header(pattern=r"^[\w-]{1,64}$")] = None,
) -> None:
    request_id.set(x_request_id or uuid.uuid4().hex)


async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


app = FastAPI(
    lifespan=lifespan,
    dependencies=[Depends(note_request_id)],
    exception_handlers={aion.InvalidValue: refuse},
)
# With no token, it serves loopback callers only.
app.mount("/aion", create_app(lambda: app.state.engine))


def find_order(id: str) -> OrderRow:
    with Session(sql) as session:
        if (row := session.get(OrderRow, id)) is None:
            raise HTTPException(404, "there is no such order")
        return row


@app.put("/orders/{id}", status_code=202)
def place(id: str, order: Order) -> None:
    """The buyer chooses the id, so a request that is sent twice places one order."""
    try:
        # The row and the start commit together, so neither is ever left without the other.
        with Session(sql) as session, session.begin():
            session.add(OrderRow(id=id, item=order.item, price=order.price))
            db.start(session, Checkout, order, id=f"order-{id}")
    except IntegrityError:
        placed = find_order(id)
        if (placed.item, placed.price) != (order.item, order.price):
            raise HTTPException(409, "another order has this id") from None


@app.get("/orders/{id}")
async def show(row: Annotated[OrderRow, Depends(find_order)]) -> dict[str, str | None]:
    try:
        run = await app.state.engine.aio.get(f"order-{row.id}")
        # The status first: once that says the run has ended, the stage is its last.
        status = await run.status()
        return {"status": status, "stage": await run.query(Checkout.progress, allow_ended=True)}
    except aion.WorkflowNotFound:
        # The run begins a moment after the commit.
        return {"status": "placed", "stage": None}
    except aion.WorkflowStalled:
        # Its code has a bug, and can answer nothing until that is mended.
        return {"status": "stalled", "stage": None}


@app.post("/orders/{id}/approval", status_code=202)
def approve(id: str, state: Annotated[dict[str, str | None], Depends(show)]) -> None:
    """This is safe to repeat too, even once the order has shipped."""
    with Session(sql) as session, session.begin():
        row = session.get_one(OrderRow, id)
        if row.approved:
            return
        if state["status"] not in ("placed", "running", "paused", "stalled"):
            raise HTTPException(409, f"the order has ended as {state['status']}")
        row.approved = True
        # The key lets only one through, of two requests that arrive together.
        db.signal(session, f"order-{id}", "approve", key="approval")
