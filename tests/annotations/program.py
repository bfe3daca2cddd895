"""A program for Python 3.14, whose annotations name what it imports only for type checkers."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

import attrs

import aion_actors as aion

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Sequence
    from numbers import Real

    from aion_actors import Context, Process


@dataclasses.dataclass
class Line:
    tags: Sequence[str]
    item: Item  # noqa: F821  (It is defined further down.)


@attrs.define
class Item:
    weight: Real


class Pair(NamedTuple):
    weight: Real
    item: Item


class Options(TypedDict):
    item: Item
    weight: NotRequired[Real]


class TooHeavy(aion.Failure):
    limit: Real

    def __init__(self, item: Item, limit: Real) -> None:
        super().__init__("too heavy")
        self.item, self.limit = item, limit


@aion.activity
def weigh(item: Item, limit: Real) -> Real:
    if item.weight > limit:
        raise TooHeavy(item, limit)
    return item.weight


@aion.workflow
async def ship(ctx: Context, item: Item, limit: Real) -> Item:
    try:
        await ctx.run(weigh, item, limit)
    except TooHeavy as error:
        return Item(error.item.weight - error.limit)
    return item


@aion.workflow
async def records(ctx: Context, line: Line, pair: Pair, options: Options) -> list[Item]:
    return [line.item, pair.item, options["item"]]


@aion.workflow
async def unresolved(ctx: Context, weight: int | Real) -> None: ...


class Basket(aion.Workflow):
    async def run(self, ctx: Context) -> None:
        self.items = []
        await ctx.receive("close")

    @aion.update
    async def add(self, ctx: Context, item: Item) -> Real:
        self.items.append(item)
        return item.weight

    @aion.query
    def over(self, weight: Real) -> list[Item]:
        return [item for item in self.items if item.weight > weight]


class Scale(aion.Entity):
    key: Real
    state: Item

    async def init(self, ctx: Context) -> None:
        self.state = Item(0)

    async def handle_call(self, ctx: Context, item: Item) -> Item:
        self.state.weight += item.weight
        return self.state


@contextlib.asynccontextmanager
async def lifespan() -> AsyncIterator[None]:
    yield


def pool(size: Real) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size)


async def idle(process: Process) -> None:
    await process.receive()
