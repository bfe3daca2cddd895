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
def charge(price: int) -> str:
    if price > CARD_LIMIT:
        raise CardDeclined(f"{price} is over the card's limit")
    logger.info("charged %d", price)
    # Give this key to the payment provider, and an attempt that runs twice charges once.
    return aion.current_activity().idempotency_key


@aion.activity(retry=aion.Retry(attempts=10))
def refund(payment: str) -> None:
    logger.info("refunded payment %s", payment)


@aion.activity(retry=aion.Retry(attempts=10))
def ship(item: str) -> None:
    logger.info("shipped %r", item)


class Checkout(aion.Workflow):
    stage = "paying"

    async def run(self, ctx: aion.Context, order: Order) -> None:
        async with ctx.saga() as saga:
            payment = await ctx.run(charge, order.price)
            saga.undo(refund, payment)
            self.stage = "awaiting approval"
            await ctx.receive("approve", timeout="24h")
            self.stage = "shipping"
            await ctx.run(ship, order.item)
        self.stage = "shipped"

    @aion.query
    def progress(self) -> str:
        return self.stage
