"""An order that is shipped, or else undone: ``python examples/order_saga.py``."""

import contextlib
import time
from dataclasses import dataclass

import aion_actors as aion

CARD_LIMIT = 1000

# What a payment provider would keep: the amount charged for each order.
payments: dict[str, int] = {}


@dataclass
class Order:
    item: str
    price: int


class CardDeclined(aion.Failure):
    pass


@aion.activity
def reserve(item: str) -> None:
    print("reserved", item)


@aion.activity(retry=aion.Retry(attempts=10))
def release(item: str) -> None:
    print("released", item)


@aion.activity(retry=aion.Retry(attempts=5), timeout="30s")
def charge(order_id: str, price: int) -> None:
    if price > CARD_LIMIT:
        raise CardDeclined(f"{price} is over the card's limit")
    print("charged", price)
    # A real provider is also given `aion.current_activity().idempotency_key`, so that an attempt
    # that runs twice charges once.
    payments[order_id] = price


@aion.activity(retry=aion.Retry(attempts=10))
def refund(order_id: str) -> None:
    if order_id in payments:
        print("refunded", payments.pop(order_id))


@aion.activity
def ship(item: str) -> None:
    print("shipped", item)


class Checkout(aion.Workflow):
    paid = False

    async def run(self, ctx: aion.Context, order: Order) -> None:
        async with ctx.saga() as saga:
            # Each undo comes before its step, which may take effect even if it is cancelled.
            saga.undo(release, order.item)
            await ctx.run(reserve, order.item)
            saga.undo(refund, ctx.workflow_id)
            await ctx.run(charge, ctx.workflow_id, order.price)
            self.paid = True
            await ctx.receive("approve", timeout="24h")
            await ctx.run(ship, order.item)

    @aion.query
    def is_paid(self) -> bool:
        return self.paid


def report(run: aion.Run[None]) -> None:
    with contextlib.suppress(aion.WorkflowFailed):
        run.result()
    print(run.id, run.status())


def main() -> None:
    with aion.Engine(":memory:", workflows=[Checkout]) as engine:
        approved = engine.start(Checkout, Order("lamp", 40), id="order-1")
        approved.signal("approve")
        report(approved)

        report(engine.start(Checkout, Order("piano", 9000), id="order-2"))

        regretted = engine.start(Checkout, Order("desk", 250), id="order-3")
        while not regretted.query(Checkout.is_paid):
            time.sleep(0.01)
        regretted.cancel("the customer changed their mind")
        report(regretted)


if __name__ == "__main__":
    main()
