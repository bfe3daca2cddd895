"""The durable end of the pipeline: a workflow for each order."""

from dataclasses import dataclass

import aion_actors as aion


@dataclass
class Order:
    id: str
    item: str
    quantity: int


@aion.activity
def reserve_stock(order: Order) -> str:
    return f"{order.quantity} x {order.item} reserved"


@aion.workflow
async def fulfil(ctx: aion.Context, order: Order) -> str:
    return await ctx.run(reserve_stock, order)
