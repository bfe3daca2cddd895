"""Activities under decorators, at the top level so that other processes can import them."""

import asyncio
import dataclasses
import functools

import pytest

import aion_actors as aion


@dataclasses.dataclass
class Order:
    cents: int


@dataclasses.dataclass
class Settings:
    currency: str = "EUR"


class Session:
    pass


def wrapping(change):
    """A decorator whose wrapper calls ``change(function, args, kwargs)``."""

    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return change(function, args, kwargs)

        return wrapper

    return decorate


logged = wrapping(lambda function, args, kwargs: function(*args, **kwargs))
session_first = wrapping(lambda function, args, kwargs: function(Session(), *args, **kwargs))
session_named = wrapping(lambda f, args, kwargs: f(*args, session=Session(), **kwargs))
settings_first = wrapping(lambda function, args, kwargs: function(Settings(), *args, **kwargs))
without_tenant = wrapping(lambda function, args, kwargs: function(*args[1:], **kwargs))
without_keywords = wrapping(lambda function, args, kwargs: function(*args))
made_blocking = wrapping(lambda function, args, kwargs: asyncio.run(function(*args, **kwargs)))


def listing_its_own(function):
    @functools.wraps(function)
    def wrapper(order, trace_id):
        return function(order)

    return wrapper


def loading(function):
    @functools.wraps(function)
    def wrapper(order_id):
        return function(Order(order_id))

    return wrapper


@session_first
def leading(session: Session, order: Order, fee: int = 0) -> int:
    return isinstance(session, Session) and order.cents + fee


@session_first
def unannotated(session, order: Order, other: Order | None = None) -> int:
    return order.cents + (other.cents if other else 0)


@session_named
def trailing(order: Order, session: Session) -> int:
    return isinstance(session, Session) and order.cents


@logged
@session_first
@settings_first
def stacked(settings: Settings, session: Session, order: Order) -> int:
    return len(settings.currency) + order.cents


@without_tenant
@without_keywords
def dropping(order: Order) -> int:
    return order.cents


@listing_its_own
def listed(order: Order) -> int:
    return order.cents


@loading
def loaded(order: Order) -> int:
    return order.cents


@session_first
async def awaiting(session: Session, order: Order) -> int:
    await asyncio.sleep(0)
    return order.cents + aion.current_activity().attempt


@made_blocking
async def adapted(order: Order) -> int:
    return order.cents


@functools.cache
def cached(cents: int) -> int:
    return cents


def _bare(session: Session, order: Order) -> int:
    return order.cents


renamed = session_first(_bare)


@logged
def plain(order: Order, fee: int) -> int:
    return order.cents + fee


CALLS = [
    (leading, (Order(5),), {}, 5),
    (leading, (Order(5), 2), {}, 7),
    (leading, (), {"order": Order(5), "fee": 1}, 6),
    (unannotated, (Order(5),), {}, 5),
    (unannotated, (Order(5), Order(1)), {}, 6),
    (trailing, (Order(5),), {}, 5),
    (stacked, (Order(5),), {}, 8),
    (dropping, ("acme", Order(5)), {"trace": "t"}, 5),
    (listed, (Order(5), "t"), {}, 5),
    (loaded, (5,), {}, 5),
    (awaiting, (Order(5),), {}, 6),
    (adapted, (Order(5),), {}, 5),
    (cached, (5,), {}, 5),
    (renamed, (Order(5),), {}, 5),
]


def workflows(executor):
    @aion.workflow
    async def every_call(ctx):
        return [
            await ctx.run(aion.activity(function, executor=executor), *args, **kwargs)
            for function, args, kwargs, _ in CALLS
        ]

    @aion.workflow
    async def forgetful(ctx):
        return await ctx.run(aion.activity(plain, executor=executor), Order(5))

    return every_call, forgetful


def check_every_call_runs(engine):
    assert engine.start("every_call").result() == [result for *_, result in CALLS]


def check_a_call_that_no_wrapper_completes_stalls(engine):
    with pytest.raises(aion.WorkflowStalled, match=r"missing 1 required .* 'fee'"):
        engine.start("forgetful").result()
