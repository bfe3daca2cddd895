import ipaddress
import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Generic, Literal, TypeVar
from uuid import UUID

import numpy as np
import pydantic
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    HttpUrl,
    IPvAnyAddress,
    PlainSerializer,
    SecretStr,
)

import aion_actors as aion
from tests.support import PATIENCE_SECONDS
from tests.values.support import relay, through_a_restart

T = TypeVar("T")
U = TypeVar("U")
Doubled = Annotated[int, AfterValidator(lambda n: n * 2)]


class Endpoint(BaseModel):
    url: HttpUrl
    address: ipaddress.IPv4Address
    mirrors: dict[IPvAnyAddress, list[HttpUrl]] = {}
    token: SecretStr | None = None
    pattern: re.Pattern[str] = re.compile("a+")
    share: Fraction = Fraction(1, 3)
    room: pydantic.ByteSize = pydantic.ByteSize(0)
    hits: defaultdict[str, list[int]] = defaultdict(list)
    wait: timedelta = timedelta()
    count: Doubled = 0


ENDPOINT = {
    "url": "https://shop.example/a",
    "address": "10.0.0.1",
    "mirrors": {"::1": ["https://mirror.example/"]},
    "token": "hunter2",
    "room": "1KiB",
    "hits": {"a": ["1"]},
    "wait": "PT1H",
    "count": 1,
}


class Strict(BaseModel, strict=True):
    id: UUID
    day: date
    pair: tuple[int, int]


class Samples(BaseModel, arbitrary_types_allowed=True):
    values: Annotated[np.ndarray, BeforeValidator(np.array), PlainSerializer(np.ndarray.tolist)]
    count: Doubled


class Item(BaseModel):
    name: str


class Event(BaseModel):
    pass


class Box(Event, Generic[T]):
    content: T


class Crate(Box[T], Generic[T]):
    label: str = ""


class Pallet(Crate[U], Generic[U]):
    pass


class ItemBox(Box[Item]):
    pass


class Approve(BaseModel):
    note: str = ""


class Reject(BaseModel):
    reason: str


class Leaf(BaseModel):
    kind: Literal["leaf"]


class Left(BaseModel):
    below: "Leaf | Left | Right"
    kind: Literal["left"]


class Right(BaseModel):
    below: "Leaf | Left | Right"
    kind: Literal["right"]


def split(text):
    if not isinstance(text, str):
        raise ValueError("tags are given as one string")
    return text.split()


@pydantic.dataclasses.dataclass
class Link:
    url: HttpUrl
    tags: Annotated[
        list[str],
        BeforeValidator(split),
    ]


@dataclass
class Hook:
    url: HttpUrl


ITEM = Item(name="tea")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Endpoint, Endpoint(**ENDPOINT)),
        (list[HttpUrl], [HttpUrl("https://shop.example/")]),
        (Hook, Hook(HttpUrl("https://shop.example/"))),
        (Link, Link("https://shop.example/", "a b")),
        (pydantic.SecretBytes, pydantic.SecretBytes(b"\xff")),
        (pydantic.Secret[date], pydantic.Secret[date](date(2030, 1, 31))),
        (pydantic.Secret[Item], pydantic.Secret[Item](ITEM)),
        (pydantic.ByteSize | int, pydantic.ByteSize(1)),
        (Box[pydantic.Json], Box[pydantic.Json](content='"1"')),
        (Box, ItemBox(content=ITEM)),
        (Box, Box[Item](content=ITEM)),
        (Box, Crate[list[Item]](content=[ITEM])),
        (Box[Item], ItemBox(content=ITEM)),
        (Box[Item], Crate[Item](content=ITEM, label="a")),
        (Box[Item], Pallet[Item](content=ITEM)),
        (Event, Crate[Item](content=ITEM)),
        (Event, Box[HttpUrl](content="https://shop.example/")),
    ],
    ids=lambda each: type(each).__name__,
)
def test_what_pydantic_can_dump_and_load_comes_back_as_it_was(open_engine, annotation, value):
    assert through_a_restart(open_engine, annotation, value) == value


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (Endpoint, ENDPOINT),
        (Strict, {"id": str(UUID(int=1)), "day": "2030-01-31", "pair": [1, 2]}),
        (Item, {"name": "tea", "ignored": True}),
        (Approve | Reject, {"reason": "too dear"}),
        (Link, {"url": "https://shop.example/", "tags": "a b"}),
        (pydantic.RootModel[list[timedelta]], ["PT1H"]),
        (pydantic.AwareDatetime, "2030-01-31T12:00:00Z"),
        (Doubled, 2),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_json_becomes_what_pydantic_makes_of_it(open_engine, annotation, given):
    @aion.workflow
    async def hold(ctx, value: annotation) -> annotation:
        await ctx.receive("go")
        return value

    open_engine(hold).start(hold, given, id="held")
    run = open_engine(hold).get("held")
    run.signal("go")
    text = pydantic.TypeAdapter(object).dump_json(given)
    assert run.result(PATIENCE_SECONDS) == pydantic.TypeAdapter(annotation).validate_json(text)


def test_a_field_that_only_its_model_can_serialize_comes_back(open_engine):
    back = through_a_restart(open_engine, Samples, Samples(values=[1.5, 2], count=1))
    assert (repr(back.values), back.count) == ("array([1.5, 2. ])", 2)


def test_a_dict_may_mix_instances_with_pydantics_spellings_or_with_ours(open_engine):
    class Job(BaseModel):
        box: Box[Item]
        wait: timedelta
        tries: int

    for wait in ("PT1H", "1h"):
        given = {"box": ItemBox(content=ITEM), "wait": wait, "tries": "2"}
        back = through_a_restart(open_engine, Job, given)
        assert back == Job(box=ItemBox(content=ITEM), wait=timedelta(hours=1), tries=2)


def test_a_deep_union_is_read_once_for_each_level(open_engine):
    tree = Leaf(kind="leaf")
    for _ in range(40):
        tree = {"below": tree, "kind": "right"}
    assert type(through_a_restart(open_engine, Left | Right, tree)) is Right


class Growing(BaseModel, arbitrary_types_allowed=True):
    values: Annotated[
        np.ndarray, BeforeValidator(lambda v: np.array(v) + 1), PlainSerializer(np.ndarray.tolist)
    ]


class Plugin(BaseModel):
    code: pydantic.ImportString


class Plugins(BaseModel):
    first: Plugin


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Growing, Growing(values=[1]), "values is of type ndarray, which cannot be stored"),
        (Plugin, Plugin(code="math.cos"), "cannot be stored"),
        (Plugins, {"first": {"code": "math.cos"}}, "may not name code to import"),
        (Box[Item], Crate[int](content=1), "content should be Item|content is not valid"),
        (Box[int], ItemBox(content=ITEM), "should be Box, but is an instance of ItemBox"),
        (Endpoint, {**ENDPOINT, "url": "nowhere"}, r"'value'\.url is not valid"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_what_a_run_could_not_read_back_is_refused_at_the_start(
    open_engine, annotation, value, message
):
    workflow = relay(annotation)
    with pytest.raises(aion.InvalidValue, match=message):
        open_engine(workflow).start(workflow, value)


def test_a_moment_that_was_in_the_future_is_still_read_once_it_has_passed(open_engine):
    class Booking(BaseModel):
        at: pydantic.FutureDatetime

    booking = Booking.model_construct(at=datetime(2000, 1, 1, tzinfo=UTC))
    assert through_a_restart(open_engine, Booking, booking) == booking


def test_a_default_that_does_not_fit_its_annotation_comes_back_as_pydantic_leaves_it(open_engine):
    class Basket(BaseModel):
        tags: list[str] = ()
        total: Decimal = 0.0

    back = through_a_restart(open_engine, Basket, Basket())
    assert (back.tags, repr(back.total)) == ((), "0.0")
