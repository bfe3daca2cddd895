"""What happens to an order: it is paid for, and then shipped once approved, or else refunded."""

import logging
from dataclasses import dataclass

import aion_actors as aion

logger = logging.getLogger("shop")

CARD_LIMIT = 1000


@dataclass
class Order:
    item: str
    price: int

    def __post_init__(self) -> None:
        if self.price <= 0:
            raise ValueError("the price must be above 0")


class CardDeclined(aion.Failure):
    pass


@aion.activity
def charge(order_id: str, price: int) -> None:
    if price > CARD_LIMIT:
        raise CardDeclined(f"{price} is over the card's limit")
    # Give the payment provider `aion.current_activity().idempotency_key`, and an attempt that runs
    # twice charges once.
    logger.info("charged %d for %r", price, order_id)


@aion.activity(retry=aion.Retry(attempts=10))
def refund(order_id: str) -> None:
    logger.info("refunded payment for %r, if there was one", order_id)


@aion.activity(retry=aion.Retry(attempts=10))
def ship(item: str) -> None:
    logger.info("shipped %r", item)


class Checkout(aion.Workflow):
    stage = "paying"

    async def run(self, ctx: aion.Context, order: Order) -> None:
        async with ctx.saga() as saga:
            # The undo comes first, since a charge may take effect even if it is cancelled.
            saga.undo(refund, ctx.workflow_id)
            await ctx.run(charge, ctx.workflow_id, order.price)
            self.stage = "awaiting approval"
            await ctx.receive("approve", timeout="24h")
            self.stage = "shipping"
            await ctx.run(ship, order.item)
        self.stage = "shipped"

    @aion.query
    def progress(self) -> str:
        return self.stage
