from __future__ import annotations

import gc
import threading
from dataclasses import dataclass
from decimal import Decimal

import attrs
import pytest

from aion_actors.model.cancellation import OUTCOMES
from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import ActivityFailed, ChildFailed, Failure, InvalidValue
from aion_actors.model.failures import decode_failure, describe_failure, encode_failure
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.status import Status


@dataclass
class Card:
    digits: str


class CardDeclined(Failure):
    def __init__(self, card: Card, *, amount: Decimal) -> None:
        super().__init__(f"{card.digits} cannot pay {amount}")
        self.card = card
        self.amount = amount


@dataclass
class DataFailure(Failure):
    card: Card
    tries: int = 1


@attrs.frozen
class AttrsFailure(Failure):
    _card: Card


class Slotted(Failure):
    __slots__ = ("__secret", "card", "never_set")
    card: Card

    def __new__(cls, card, secret):
        return super().__new__(cls)

    def __init__(self, card, secret):
        self.card, self.__secret = card, secret

    def __str__(self):
        return f"{self.card.digits} {self.__secret}"


class DiskFailure(Failure, OSError):
    pass


class Several(Failure):
    errors: list[BaseException]


CARD = Card("4242")


def stored(error):
    return encode_failure(error, DEFAULT_LIMITS)


def through(error):
    return decode_failure(stored(error), strict=True)


def stored_then_unloaded(base, *args):
    error = type("Unloaded", (base,), {})(*args)
    error.card = CARD
    data = stored(error)
    del error
    gc.collect()
    return data


@pytest.mark.parametrize(
    "error",
    [
        *(base("why", 1) for base in OUTCOMES),
        Failure(),
        TimeoutError(110, "timed out", "file"),
        DiskFailure(28, "full"),
        CardDeclined(CARD, amount=Decimal("1.50")),
        DataFailure(CARD, tries=2),
        AttrsFailure(CARD),
        Slotted(CARD, 7),
        ActivityFailed("charge", "KeyError", "'x'", "Traceback"),
        ChildFailed("child", Status.TIMED_OUT, "late"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_failure_comes_back_whatever_its_constructor(error):
    back = through(error)
    assert type(back) is type(error)
    assert (str(back), back.args) == (str(error), error.args)
    assert repr(vars(back)) == repr(vars(error))
    assert stored(back) == stored(error)


def test_the_stored_format_never_changes():
    data = bytes.fromhex("93c70017ac") + b"TimeoutError"
    data += encode(
        {
            "base": "TimeoutError",
            "module": "builtins",
            "qualname": "TimeoutError",
            "message": "late",
            "args": ["late"],
            "shown": [],
            "attributes": {},
        }
    )
    assert stored(TimeoutError("late")) == data
    assert decode(data)["message"] == "late"


def test_describing_a_failure_needs_no_class():
    assert describe_failure(stored_then_unloaded(Failure, "why")) == "Unloaded: why"
    assert describe_failure(stored(Failure())) == "Failure"


def test_a_class_that_is_not_loaded_is_refused_or_becomes_a_plain_failure():
    data = stored_then_unloaded(Failure, "why", CARD)
    with pytest.raises(InvalidValue, match="Unloaded is not loaded; import"):
        decode_failure(data, strict=True)
    back = decode_failure(data, strict=False)
    assert (type(back), str(back), back.card) == (Failure, str(("why", CARD)), {"digits": "4242"})


@pytest.mark.parametrize("strict", [True, False])
def test_an_unknown_timeout_is_a_timeout(strict):
    back = decode_failure(stored_then_unloaded(TimeoutError, "late"), strict=strict)
    assert (type(back), str(back)) == (TimeoutError, "late")


def test_namesakes_are_told_apart_by_module_and_then_the_newest_wins():
    def define(module):
        return type("Namesake", (Failure,), {"__module__": module})

    old, new, other = define("shop"), define("shop"), define("bank")
    assert type(through(old())) is new
    assert type(through(other())) is other


def test_a_class_may_move_to_another_module():
    data = stored_then_unloaded(Failure, "why")
    moved = type("Unloaded", (Failure,), {"__module__": "elsewhere"})
    assert type(decode_failure(data, strict=True)) is moved


@pytest.mark.parametrize(
    "args", [(threading.Lock(),), ("why", threading.Lock()), (CARD,), ("why", CARD, Status.FAILED)]
)
def test_the_message_survives_args_that_do_not(args):
    error = Failure(*args)
    for back in (through(error), through(through(error))):
        assert (type(back), str(back), len(back.args)) == (Failure, str(error), len(args))


def test_what_cannot_be_stored_is_kept_as_a_short_repr():
    error = CardDeclined(CARD, amount=Decimal(1))
    error.card = threading.Lock()
    error.body = "x" * 10_000
    error.itself = error
    data = encode_failure(error, Limits(max_value_bytes=2000))
    back = decode_failure(data, strict=True)
    assert len(data) <= 2000
    assert (back.card, back.itself, back.amount) == (repr(error.card), repr(error), 1)
    assert back.body.startswith("'xxx")
    assert len(back.body) <= 200


def test_an_enormous_message_is_cut():
    data = encode_failure(Failure("x" * 10_000), Limits(max_value_bytes=2000))
    assert len(data) <= 2000
    assert str(decode_failure(data, strict=True)) == "x" * 500 + "..."


def test_a_message_that_needs_what_was_not_stored_is_still_the_same():
    class Locked(Failure):
        def __str__(self):
            return f"locked: {self.lock.locked()}"

    error = Locked()
    error.lock = threading.Lock()
    back = through(through(error))
    assert isinstance(back, Locked)
    assert str(back) == "locked: False"


def test_a_broken_str_and_repr_do_not_stop_a_failure_being_stored():
    class Broken(Failure):
        def __str__(self):
            raise RuntimeError

        __repr__ = __str__

    assert isinstance(through(Broken(Broken())), Broken)


def test_failures_inside_a_failure_survive_and_other_exceptions_become_text():
    error = Several("two")
    error.cause = CardDeclined(CARD, amount=Decimal(1))
    error.errors = [DataFailure(CARD), TimeoutError("late")]
    error.others = {"a": [Failure("kept"), KeyError("k")]}
    back = through(error)
    assert (type(back.cause), back.cause.card) == (CardDeclined, CARD)
    assert repr(back.errors) == repr(error.errors)
    assert repr(back.others["a"]) == repr([Failure("kept"), "KeyError('k')"])


def test_a_very_long_chain_of_failures_is_cut_short():
    error = Failure("root")
    for _ in range(1000):
        outer = Failure("outer")
        outer.cause, error = error, outer
    assert str(through(error)) == "outer"


def test_an_attribute_that_ignores_its_annotation_is_kept_as_it_was():
    assert through(CardDeclined(CARD, amount=1.5)).amount == 1.5


def test_a_record_that_no_longer_fits_is_refused_only_when_strict():
    data = stored(DataFailure(card=Card(4242)))
    with pytest.raises(InvalidValue, match=r"failure\.card\.digits should be str"):
        decode_failure(data, strict=True)
    assert decode_failure(data, strict=False).card == {"digits": 4242}


@pytest.mark.parametrize("data", [b"", encode(1), encode(CARD)])
def test_other_bytes_are_refused(data):
    with pytest.raises(InvalidValue):
        decode_failure(data, strict=False)
    with pytest.raises(InvalidValue):
        describe_failure(data)
