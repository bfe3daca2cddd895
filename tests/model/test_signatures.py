from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from decimal import Decimal

import pytest
from hypothesis import given, strategies as st

from aion_actors.model.calls import pack_call, unpack_call
from aion_actors.model.codec import encode, same_value
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.signatures import Signature
from tests.model.strategies import quick


def ship(ctx, order: Order, weight: float = 1.0, *, to: str = None) -> list[Order]: ...  # noqa: RUF013


# Made before Order exists, as a decorator would.
SHIP = Signature(ship, "ship", skip=1)


@dataclass
class Order:
    id: int


def call(*args, **kwargs):
    return pack_call(args, kwargs, DEFAULT_LIMITS)


def through(signature, *args, **kwargs):
    return signature.unpack(signature.pack(args, kwargs, DEFAULT_LIMITS))


def test_arguments_and_results_are_rebuilt_from_annotations():
    assert repr(through(SHIP, {"id": 1}, weight=2)) == repr(([Order(1)], {"weight": 2.0}))
    assert SHIP.read_result(encode([Order(1)])) == [Order(1)]


def test_defaults_are_not_stored():
    assert through(SHIP, Order(1)) == ([Order(1)], {})


def test_none_fits_a_parameter_whose_default_it_is():
    assert through(SHIP, Order(1), to=None)[1] == {"to": None}


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((), {}), ((1, "a"), {"k": None}), (([1], Order(1)), {"k": (2,)}), (tuple(range(20)), {})],
)
def test_a_call_is_stored_as_a_list_and_a_dict_with_or_without_checks(args, kwargs):
    anything = Signature(lambda *args, **kwargs: None, "anything")
    stored = encode([list(args), kwargs])
    assert anything.pack(args, kwargs, DEFAULT_LIMITS) == call(*args, **kwargs) == stored


def test_a_call_unpacks_as_plain_data_without_its_function():
    assert unpack_call(call(Order(1), to="x")) == (({"id": 1},), {"to": "x"})


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "ship(order, weight, to) cannot take this call: missing a required argument"),
        ((Order(1), 1, 2), {}, "too many positional"),
        ((Order(1),), {"colour": 1}, "unexpected keyword argument 'colour'"),
        ((Order(1),), {"ctx": 1}, "multiple values"),
        ((1,), {}, "ship: argument 'order' should be Order"),
        ((Order("1"),), {}, "ship: argument 'order'.id should be int"),
        ((Order(1),), {"to": 1}, "ship: argument 'to' should be str"),
        ((Order(object()),), {}, "ship: argument 'order'.id is of type object"),
    ],
)
def test_a_call_that_does_not_fit_names_the_function_and_parameter(args, kwargs, message):
    with pytest.raises(InvalidValue) as refusal:
        SHIP.pack(args, kwargs, DEFAULT_LIMITS)
    assert message in str(refusal.value)


def test_stored_arguments_are_checked_again_when_read():
    with pytest.raises(InvalidValue, match="cannot take this call"):
        SHIP.unpack(call())
    with pytest.raises(InvalidValue, match="not the arguments of a call"):
        SHIP.unpack(encode([1, 2]))
    with pytest.raises(InvalidValue, match=r"ship: result\[0\] should be Order"):
        SHIP.read_result(encode([1]))


def test_starred_parameters_annotate_each_argument():
    def many(first: int, /, *orders: Order, **named: Order): ...

    signature = Signature(many, "many")
    assert through(signature, 1, {"id": 2}, first={"id": 3}) == ([1, Order(2)], {"first": Order(3)})
    with pytest.raises(InvalidValue, match="many: argument 3 should be Order"):
        through(signature, 1, Order(2), 3)


def test_limits_apply_to_each_argument_by_itself():
    limits = Limits(max_value_bytes=10, max_value_depth=1)
    assert unpack_call(pack_call(("x" * 9, [1]), {"k": "x" * 9}, limits))[0] == ("x" * 9, [1])
    with pytest.raises(InvalidValue, match=r"argument 2 .*max_value_bytes"):
        pack_call((1, "x" * 10), {}, limits)
    with pytest.raises(InvalidValue, match=r"argument 'k'\[0\] .*max_value_depth"):
        pack_call((), {"k": [[1]]}, limits)


def test_annotations_are_found_through_any_kind_of_callable():
    class Service:
        def __call__(self, order: Order): ...

    wrapped = functools.wraps(Service())(lambda *args: None)
    for fn in (Service(), Service().__call__, wrapped, functools.partial(ship, None)):
        assert through(Signature(fn, "f"), {"id": 1}) == ([Order(1)], {})


def test_a_local_class_is_found_in_the_closure_or_the_namespace():
    @dataclass
    class Part:
        n: int

    @dataclass
    class Order:
        part: Part

    def closes(part: Part):
        return Part

    def does_not(order: Order): ...

    assert through(Signature(closes, "f"), Part(1)) == ([Part(1)], {})
    signature = Signature(does_not, "f", namespace=locals())
    assert through(signature, Order(Part(1))) == ([Order(Part(1))], {})


def test_an_unresolved_hint_passes_plain_data_and_refuses_records_until_it_resolves():
    def f(x: list[Missing]): ...  # noqa: F821

    namespace = {}
    signature = Signature(f, "f", namespace=namespace)
    assert through(signature, [{"id": 1}]) == ([[{"id": 1}]], {})
    with pytest.raises(InvalidValue, match=r"'list\[Missing\]' cannot be resolved"):
        signature.unpack(call([Order(1)]))
    namespace["Missing"] = Order
    assert through(signature, [Order(1)]) == ([[Order(1)]], {})


def test_calls_are_the_same_whatever_the_order_of_keywords():
    assert same_value(call(1, a=1, b=Order(2)), call(1, b={"id": 2}, a=1))
    assert not same_value(call(1), call(True))


@dataclass
class Parcel:
    id: str
    cents: int
    weight: float
    tags: list[str]
    extra: dict[str, int] | None


_IN_ANY_FIELD = (
    st.sampled_from([None, True, 2**64, -(2**63), 1.5, 7, "a", "é" * 5000, b"", Decimal(1), (1,)])
    | st.lists(st.sampled_from(["a", 1]), max_size=2)
    | st.sampled_from([["a"] * 20, {"a": 1}, {"a": "b"}, {1: 1}, Order(1)])
)


@quick
@given(
    st.dictionaries(st.sampled_from(list(Parcel.__annotations__)), _IN_ANY_FIELD, max_size=2),
    st.sampled_from([DEFAULT_LIMITS, Limits(max_value_bytes=64), Limits(max_value_depth=1)]),
)
def test_a_flat_record_fares_as_it_does_the_general_way(changes, limits):
    def flat(parcel: Parcel) -> Parcel: ...
    def general(parcel: Parcel | Order) -> Parcel | Order: ...

    def outcome(function):
        signature = Signature(function, "send")
        signature.pack((sound,), {})  # Only calls after the first can take the short way.
        try:
            call = signature.pack((parcel,), {}, limits)
            result = signature.pack_result(parcel, limits)
            return call, result, repr(signature.unpack(call)), repr(signature.read_result(result))
        except InvalidValue as error:
            return str(error)

    sound = Parcel("p", 1, 2.0, ["a"], None)
    parcel = replace(sound, **changes)
    assert outcome(flat) == outcome(general)
