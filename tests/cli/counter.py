"""The workflows that the tests of the run verbs operate."""

import dataclasses
from decimal import Decimal

import aion_actors as aion

NASTY = "[bold]\x1b]0;title\x07\x1b[31m:smile:"


@dataclasses.dataclass
class Item:
    name: str
    price: Decimal = Decimal(1)


class SoldOut(aion.Failure):
    pass


class Basket(aion.Workflow):
    async def run(self, ctx, first: Item):
        self.items = [first]
        return {"items": self.items, "note": await ctx.receive("close")}

    @aion.query
    def item(self, index: int) -> Item:
        return self.items[index]

    @aion.update
    async def add(self, ctx, item: Item) -> int:
        if not item.price:
            raise SoldOut(item.name)
        self.items.append(item)
        return len(self.items)


@aion.workflow
async def echo(ctx, *values):
    return list(values)


@aion.workflow
async def waiter(ctx):
    return await ctx.receive("go")


@aion.workflow
async def buggy(ctx):
    raise RuntimeError(f"{NASTY}\nsecond line")


@aion.activity(retry=aion.Retry(5, initial="1h", max_delay="1h"))
def charge():
    raise ConnectionError(f"the bank is down {NASTY}")


@aion.workflow
async def checkout(ctx):
    await ctx.run(charge)


@aion.workflow
async def busy(ctx, steps: int, padding: str):
    for _ in range(steps):
        await ctx.sleep("1ms")


deliveries = []


@aion.activity
def deliver():
    deliveries.append(None)
    if len(deliveries) == 1:
        raise SoldOut("no van")
    return "delivered"


@aion.workflow
async def delivery(ctx):
    return await ctx.run(deliver)


WORKFLOWS = [Basket, echo, waiter, buggy, checkout, busy, delivery]
