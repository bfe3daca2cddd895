"""Files of orders, one JSON object a line: reader -> pool of workers -> bus -> workflows.

None of these processes is durable, and none needs to be. A file stays in the inbox until all its
orders have been acknowledged, and starting a workflow again under the same id does nothing. So any
of them can die at any moment, and each order still gets exactly one run.
"""

import json
import logging
from pathlib import Path

from orders import Order, fulfil

import aion_actors as aion

logger = logging.getLogger("ingest")

HERE = Path(__file__).parent


class Intake(aion.Server):
    """Owns the bus, which turns events into workflows one at a time."""

    async def init(self, ctx: aion.Process) -> None:
        client = ctx.client

        async def start_order(event: aion.BusEvent) -> str | None:
            """Returns why the order is refused. Any other trouble is not the order's fault."""
            order = event.payload
            try:
                await client.start(fulfil, order, id=f"order-{order.id}")
            except (aion.InvalidValue, aion.IdConflict) as error:
                return str(error)
            return None

        self.bus = aion.EventBus(capacity=16)
        self.bus.on("order", start_order)
        self.bus.start()
        # A kill skips `terminate`.
        ctx.spawn(stop_bus_after, ctx.pid, self.bus)

    async def handle_call(self, ctx: aion.Process, message: str) -> aion.EventBus:
        return self.bus

    async def terminate(self, ctx: aion.Process, reason: object) -> None:
        await ctx.offload(self.bus.stop)


async def stop_bus_after(ctx: aion.Process, owner: aion.Pid, bus: aion.EventBus) -> None:
    ctx.monitor(owner)
    await ctx.receive(aion.Down)
    await ctx.offload(bus.stop)


class Worker(aion.Server):
    """Answers a file's path once every order in it has its workflow, with the lines that cannot."""

    async def init(self, ctx: aion.Process) -> None:
        self.bus = await ctx.call("ingest.intake", "bus")

    async def handle_call(self, ctx: aion.Process, path: Path) -> list[bytes]:
        rejected = []
        for number, line in enumerate((await ctx.offload(path.read_bytes)).splitlines(), 1):
            if line.strip() and (problem := await self.submit(line)):
                logger.warning("%r, line %d, is rejected: %s", path.name, number, problem)
                rejected.append(line)
        return rejected

    async def submit(self, line: bytes) -> str | None:
        try:
            order = Order(**json.loads(line))
        except (ValueError, TypeError, RecursionError) as error:
            return f"it is not a JSON object with id, item and quantity ({error})"
        # A BusError crashes the worker, and the file is tried again.
        ack = await self.bus.emit_wait("order", order)
        problem: str | None = await ack
        return problem


async def reader(ctx: aion.Process, folder: str) -> None:
    """Shares the inbox's files among the workers that are alive."""
    inbox = HERE / folder
    while True:
        paths = await ctx.offload(lambda: sorted(filter(Path.is_file, inbox.glob("*.jsonl"))))
        jobs = [
            ctx.spawn(hand_over, worker, path, link=True)
            for worker, path in zip(ctx.members("pool.worker"), paths, strict=False)
        ]
        for job in jobs:
            await ctx.join(job)
        if not jobs:
            await ctx.sleep("50ms")


async def hand_over(ctx: aion.Process, worker: aion.Pid, path: Path) -> None:
    try:
        rejected = await ctx.call(worker, path, timeout=None)
    except aion.ProcessExited:
        return  # Its supervisor replaces the worker, and the file is still there.
    if rejected:
        await ctx.offload(path.with_suffix(".rejected").write_bytes, b"\n".join(rejected) + b"\n")
    await ctx.offload(path.rename, path.with_suffix(".done"))
