from __future__ import annotations

import abc
import enum
import os
from collections.abc import Iterable, Mapping, Sequence, Set as AbstractSet
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
)

import attrs
import pydantic
import pytest
from typing_extensions import TypeAliasType

from aion_actors.model.codec import encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.shapes import reader

T = TypeVar("T")


def read(annotation, value):
    return reader(annotation)(encode(value))


class Animal(abc.ABC):  # noqa: B024
    pass


@dataclass(frozen=True)
class Cat(Animal):
    name: str


@dataclass(frozen=True)
class Dog(Animal):
    name: str


@dataclass(frozen=True, slots=True)
class Lion(Cat):
    mane: bool


class Color(enum.StrEnum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Mascot(enum.Enum):
    TOM = Cat("Tom")
    PAIR = (1, 2)


class Point(NamedTuple):
    x: float
    owner: Cat | None = None


class Home(TypedDict):
    cat: Cat
    since: NotRequired[date]


@dataclass
class Tree(Generic[T]):
    item: T
    children: list[Tree[T]] = field(default_factory=list)


@dataclass
class CatTree(Tree[Cat]):
    pass


@dataclass
class TaggedTree(Tree[T]):
    tag: T | None = None


@dataclass
class Chain:
    next: Self | None


@dataclass(kw_only=True)
class Entry:
    class Kind(enum.Enum):
        A = 1

    kind: Kind
    date: date | None = None
    limit: int = None


@attrs.frozen(cache_hash=True)
class Account:
    _owner: Cat
    cents: int = attrs.field(converter=lambda euros: round(float(euros) * 100))
    tags: tuple[str, ...] = attrs.field(default="a b", converter=lambda text: tuple(text.split()))


class Order(pydantic.BaseModel):
    order_id: int = pydantic.Field(alias="orderId", gt=0)
    cat: Cat | None = None
    at: pydantic.AwareDatetime | None = None


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Cats(pydantic.RootModel[list[Cat]]):
    pass


class Named(Protocol):
    name: str


CatId = NewType("CatId", int)
Pets = TypeAliasType("Pets", "Cat | list[Pets]")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))
TOM, REX = Cat("Tom"), Dog("Rex")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (None, None),
        (float | int, 1),
        (list[int] | tuple[int, ...], (1,)),
        (Cat | Dog, REX),
        (Cat | Dog | None, Lion("Leo", True)),
        (list[Cat] | list[Dog], [REX]),
        (Cat | dict[str, str], {"name": "Tom"}),
        (Cat | dict[str, str], TOM),
        (Cat | Any, TOM),
        (Color | str, "red"),
        (Color | str, Color.RED),
        (Cat, Lion("Leo", True)),
        (list[Animal], [TOM, REX]),
        (dict[Cat, frozenset[Color]], {TOM: frozenset({Color.RED})}),
        (tuple[int, Cat], (1, TOM)),
        (tuple[()], ()),
        (tuple, (1, "a")),
        (Sequence[Cat], (TOM,)),
        (Sequence[str], "text"),
        (Iterable[Cat], {TOM}),
        (AbstractSet[int], frozenset({1})),
        (Mapping[str, Cat], {"a": TOM}),
        (Access, Access.READ | Access.WRITE),
        (list[Mascot], [Mascot.TOM, Mascot.PAIR]),
        (Point, Point(1.0, TOM)),
        (Home, {"cat": TOM}),
        (Home, {"cat": TOM, "more": 1}),
        (Literal["a", 1, Color.RED], Color.RED),
        (Literal[1, True], True),
        (CatId, 1),
        (Annotated[Cat, ["unhashable"]], TOM),
        (Pets, [TOM, [[TOM]]]),
        (Pair[Cat], (TOM, TOM)),
        (Tree[Cat], Tree(TOM, [Tree(TOM)])),
        (CatTree, CatTree(TOM)),
        (Tree[Cat], TaggedTree(TOM, tag=TOM)),
        (Chain, Chain(Chain(None))),
        (Entry, Entry(kind=Entry.Kind.A, date=date(2024, 1, 1))),
        (Account, Account(TOM, "1.5", "x y")),
        (set[Account], {Account(TOM, 1)}),
        (Order, Order(orderId=1, cat=TOM, at=datetime(2024, 1, 1, tzinfo=UTC))),
        (pydantic.BaseModel, Cats([TOM])),
        (Page[Cat], Page[Cat](items=[TOM])),
        (Path, Path("a")),
        (os.PathLike, Path("a")),
    ],
)
def test_a_value_that_fits_comes_back_as_it_was(annotation, value):
    back = read(annotation, value)
    assert back == value
    assert repr(back) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (float, 2**53, float(2**53)),
        (float | None, 1, 1.0),
        (tuple[int, ...], [1], (1,)),
        (tuple[int, Cat], [1, {"name": "Tom"}], (1, TOM)),
        (Cat | None, {"name": "Tom"}, TOM),
        (Cat | Point, {"x": 1}, Point(1.0)),
        (Point, [1], Point(1.0)),
        (Color, "red", Color.RED),
        (str, Color.RED, "red"),
        (Account, {"owner": {"name": "Tom"}, "cents": "1.5"}, Account(TOM, "1.5")),
        (Order, {"orderId": 1}, Order(orderId=1)),
        (Order, {"order_id": 1}, Order(orderId=1)),
        (Cats, [{"name": "Tom"}], Cats([TOM])),
    ],
)
def test_what_json_can_say_is_accepted_where_nothing_is_lost(annotation, sent, expected):
    assert repr(read(annotation, sent)) == repr(expected)


@pytest.mark.parametrize("annotation", [Any, object, T, Named, dict])
def test_an_annotation_that_names_no_class_gives_plain_data(annotation):
    assert read(annotation, TOM) == {"name": "Tom"}


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (int, 1.9, "value should be int, but is the float 1.9"),
        (int, True, "should be int"),
        (bool, "false", "should be bool"),
        (str, b"a", "should be str"),
        (None, 0, "should be None"),
        (float, 2**53 + 1, "no float is exactly"),
        (float, 2**1024 - 1, "no float is exactly"),
        (list[int], "12", "should be list[int]"),
        (Sequence[int], "12", "should be Sequence[int]"),
        (tuple[int, int], (1,), "should be tuple[int, int]"),
        (dict[int, int], {"a": 1}, "value{'a'} should be int"),
        (dict[str, list[Cat]], {"a": [TOM, Cat(1)]}, "value['a'][1].name should be str"),
        (list[Cat] | None, [Cat(1)], "value[0].name should be str"),
        (int | None, "a", "should be int | None"),
        (Cat, REX, "should be Cat, but is an instance of Dog"),
        (Cat, {}, "lacks the field 'name'"),
        (Cat, {"name": "Tom", "age": 1}, "has the field 'age'"),
        (Cat | Dog, {"name": "Tom"}, "fits Cat and Dog alike"),
        (Color, "blue", "should be a value of Color"),
        (Access, True, "should be a value of Access"),
        (Literal[1], True, "should be 1"),
        (Home, {}, "lacks the key 'cat'"),
        (Home, {"cat": TOM, "since": 1}, "value['since'] should be date"),
        (Tree[int], Tree(1, [Tree("a")]), "value.children[0].item should be int"),
        (Order, {"orderId": "one"}, "value.orderId is not valid: Input should be a valid integer"),
        (Order, {"orderId": 0}, "value.orderId is not valid: Input should be greater than 0"),
        (Account, {"owner": TOM, "_owner": TOM}, "both by its name and by its alias"),
        (Order, {"orderId": 1, "at": datetime(2024, 1, 1)}, "value.at is not valid"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_misfit_is_refused_with_its_path(annotation, value, message):
    with pytest.raises(InvalidValue) as refusal:
        read(annotation, value)
    assert message in str(refusal.value)


def test_a_subclass_that_is_not_loaded_is_refused():
    stranger = make_dataclass("Tiger", ["name", "stripes"])("Tim", 3)
    with pytest.raises(InvalidValue, match="Tiger, and no loaded subclass"):
        read(Cat, stranger)


def test_classes_of_one_name_are_told_apart_by_their_fields():
    first, second = make_dataclass("Item", ["a"]), make_dataclass("Item", ["b"])
    assert read(first | second, second(1)) == second(1)


@pytest.mark.parametrize(
    "new",
    [
        make_dataclass("Cat", [("name", str), ("lives", int, 9)]),
        attrs.make_class(
            "Cat", {"name": attrs.field(), "lives": attrs.field(default="9", converter=int)}
        ),
        pydantic.create_model("Cat", name=(str, ...), lives=(int, 9)),
    ],
)
def test_a_class_may_move_and_gain_a_defaulted_field(new):
    back = read(new, TOM)
    assert (type(back), back.name, back.lives) == (new, "Tom", 9)


@pytest.mark.parametrize(
    ("define", "hook"), [(dataclass, "__post_init__"), (attrs.define, "__attrs_post_init__")]
)
def test_a_hook_sets_up_helpers_but_does_not_change_a_field_twice(define, hook):
    def double(self):
        self.n *= 2
        self.helper = "ready"

    base = type("Base", (), {})
    cls = define(type("Doubled", (base,), {"__annotations__": {"n": int}, hook: double}))
    back = read(cls, cls(1))
    assert (back.n, back.helper) == (2, "ready")


def test_fields_outside_the_constructor_are_restored():
    @dataclass
    class Login:
        password: InitVar[str]
        digest: int = field(init=False)

        def __post_init__(self, password):
            self.digest = len(password)

    @dataclass
    class Counter:
        count: int = field(init=False, default=0)

    counter = Counter()
    counter.count = 3
    assert read(Login, Login("secret")).digest == 6
    assert read(Counter, counter).count == 3


def test_a_model_keeps_its_extras_and_unset_fields_and_is_not_transformed_twice():
    class Patch(pydantic.BaseModel, extra="allow"):
        n: Annotated[int, pydantic.AfterValidator(lambda n: n * 2)]
        note: str = ""
        _half: int

        @pydantic.model_validator(mode="after")
        def halve(self):
            self._half = self.n // 2
            return self

    back = read(Patch, Patch(n=1, more=[1]))
    assert back.model_dump(exclude_unset=True) == {"n": 2, "more": [1]}
    assert back._half == 1


def test_a_pydantic_dataclass_comes_back():
    @pydantic.dataclasses.dataclass
    class Line:
        cat: Cat
        count: int = pydantic.Field(default=1, gt=0)

    assert read(Line, Line(TOM)) == Line(TOM)


def test_members_that_compare_by_identity_are_all_kept():
    token = make_dataclass("Token", ["n"], eq=False)
    assert [member.n for member in read(set[token], {token(1), token(1)})] == [1, 1]


def test_a_value_at_the_depth_limit_can_be_read():
    chain = None
    for _ in range(100):
        chain = Chain(chain)
    assert encode(read(Chain, chain)) == encode(chain)


def test_each_read_gives_a_value_of_its_own():
    data = encode([1])
    reader(list[int])(data).append(2)
    assert reader(list[int])(data) == [1]


def test_readers_are_cached():
    assert reader(list[Cat]) is reader(list[Cat])
