"""The code of the runs in ``format_1.jsonl``, which a release with format 1 exported while open.

It ignored `Annotated` constraints, and stored plain data as it was given.
"""

from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Generic, TypeVar

import attrs
from pydantic import AfterValidator, BaseModel, Field, RootModel

import aion_actors as aion

T = TypeVar("T")
Positive = Annotated[int, Field(gt=0)]


@attrs.define
class Size:
    width: int


class Item(BaseModel):
    item_id: int = Field(0, alias="itemId")


class Box(BaseModel, Generic[T]):
    content: T


class Order(BaseModel, extra="allow", arbitrary_types_allowed=True):
    count: Annotated[int, AfterValidator(lambda n: n * 2)]
    when: date | str = ""
    item: Item | None = None
    size: Size | None = None
    price: Decimal = Decimal(0)


class Approve(BaseModel):
    note: str = ""


class Reject(BaseModel):
    reason: str


@aion.activity
def amend(order: Order, change: Positive, box: Box) -> Order:
    return {"count": order.count + change}


@aion.workflow
async def review(
    ctx,
    order: Order,
    change: Positive,
    box: Box,
    verdict: Approve | Reject,
    numbers: RootModel[list[int]],
    wait: float | timedelta,
):
    seen = [order, sorted(order.model_fields_set), change, box, verdict, numbers, wait]
    seen.append(
        await ctx.run(amend, {"count": 1, "price": "1.5"}, change, Box[Item](content=Item()))
    )
    seen += [await ctx.receive("order", Order), await ctx.receive("change", Positive)]
    # This is recorded, so the history has what that release made of each value.
    await ctx.run(note, repr(seen))
    await ctx.receive("go")
    return repr(seen)


@aion.activity
def note(text: str) -> None:
    pass
