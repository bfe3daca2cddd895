"""The workflows that the sharing tests run."""

import dataclasses
from decimal import Decimal

import aion_actors as aion
from tests.engine.helpers import Collector, Declined, deadline, echo, waiter


@dataclasses.dataclass
class Item:
    name: str
    price: Decimal = Decimal(1)


TEA = Item("tea", Decimal("2.50"))


class Cart(aion.Workflow):
    def __init__(self):
        self.items = []
        self.released = False

    async def run(self, ctx, first: Item, scale: float = 1.0) -> list[Item]:
        self.items.append(first)
        ctx.on_query("first", self.first)
        await ctx.receive("release")
        self.released = True
        await ctx.receive("close")
        return self.items

    def first(self) -> Item:
        return self.items[0]

    @aion.query
    def item(self, index: int) -> Item:
        return self.items[index]

    @aion.query
    def size(self) -> int:
        return len(self.items)

    @aion.query
    def garbled(self):
        raise OSError("no file \udcff")

    @aion.update
    async def add(self, ctx, item: Item) -> Item:
        if not item.price:
            raise Declined(7)
        self.items.append(item)
        return item

    @aion.update
    async def add_when_released(self, ctx, name: str) -> int:
        await ctx.wait_until(lambda: self.released)
        self.items.append(Item(name))
        return len(self.items)


class Shelf(aion.Entity):
    state: list[Item]

    async def init(self, ctx):
        self.state = []

    async def handle_cast(self, ctx, item: Item):
        self.state.append(item)

    async def handle_call(self, ctx, name: str) -> Item:
        if name == "missing":
            raise Declined(404)
        if name == "slow":
            await ctx.join("supplier")
        self.state.append(Item(name))
        return self.state[-1]

    @aion.query
    def names(self) -> list[str]:
        return [item.name for item in self.state]


@aion.workflow
async def refused(ctx):
    raise Declined(await ctx.receive("code"))


@aion.workflow
async def buggy(ctx):
    raise KeyError("oops")


@aion.workflow(name="edition")
async def first_edition(ctx):
    return 1


@aion.workflow(name="edition", version=2)
async def second_edition(ctx):
    return 2


WORKFLOWS = [Cart, Shelf, Collector, deadline, echo, waiter, refused, buggy]
WORKFLOWS += [first_edition, second_edition]
