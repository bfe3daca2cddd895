"""What happens to an order: it is paid for, and then shipped once approved, or else refunded."""

import logging
from dataclasses import dataclass

from models import Sale, db
from sqlalchemy.orm import Session

import aion_actors as aion

logger = logging.getLogger("shop")

CARD_LIMIT = 1000


@dataclass
class Order:
    item: str
    price: int
    address: str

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
def ship(order: Order) -> None:
    logger.info("shipped %r", order.item)


@db.transaction(retry=aion.Retry(attempts=10))
def book_sale(session: Session, item: str, price: int) -> None:
    """The row is added exactly once, even if the worker dies just after its commit."""
    session.add(Sale(item=item, price=price))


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
            await ctx.run(ship, order)
        await ctx.run(book_sale, order.item, order.price)
        self.stage = "shipped"

    @aion.query
    def progress(self) -> str:
        return self.stage
