"""Checking the arguments and the result of a call against its function's annotations."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgpack import unpackb

from aion_actors.model.calls import (
    NO_LIMITS,
    check_keywords,
    framing,
    is_unvalidated,
    join_settled,
    pack_small,
    pack_unvalidated,
    split_call,
)
from aion_actors.model.codec import encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.flat_records import FlatRecord
from aion_actors.model.hints import Names, names_of_function
from aion_actors.model.intake import Intake
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.parameters import Binding, Parameters, has_moved
from aion_actors.model.shape_basics import ANY, Shape
from aion_actors.model.shapes import Scope, reader_of, rebuild
from aion_actors.model.value_format import LEAVES
from aion_actors.model.value_tree import load, named_within

_MAX_FORMS = 256

_UNTYPED = Intake(Names(), Any)

_Form = int | tuple[Any, ...]
"""The number of a call's positional arguments, and then its keywords if it has any."""


class _Slot(NamedTuple):
    """Where one argument goes."""

    exact: frozenset[type]
    intake: Intake
    label: str


class _Plan(NamedTuple):
    """Where all the arguments of a call go, and the names to store for the positional ones."""

    slots: list[_Slot]
    names: list[str]


class Signature:
    """Checks and rebuilds the calls of `fn`, which errors call `name`.

    `skip` counts the leading parameters that callers do not pass, such as ``self`` and ``ctx``.
    Annotations are resolved at first use, among the variables that `fn` closes over, then in
    `namespace`, then in its module. `returns` gives the result's type, if `fn` does not.

    If `fn` is under a wrapper that takes ``*args``, a call that does not fit may be one that the
    wrapper completes. That is always assumed if its callers are `trusted`, as an activity's are.
    A call that may come from outside has to give all the plain data that the function asks for.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        skip: int = 0,
        namespace: Mapping[str, Any] | None = None,
        *,
        trusted: bool = False,
        returns: Callable[[], Any] | None = None,
    ) -> None:
        self.name = name
        self._fn = fn
        self._skip = skip
        self._namespace = namespace
        self._trusted = trusted
        self._returns = returns
        # The likeliest plan comes first. Only a wrapped function has more than one.
        self._plans: dict[_Form, list[_Plan]] = {}
        # Most calls are a few scalars by position. By the first bytes of such a call: its last
        # bytes, and the types that each argument may have.
        self._scalar_calls: dict[bytes, tuple[bytes, list[frozenset[type]]]] = {}
        # Most others are one record. Its class, and the bytes that come before and after it.
        self._record_call: tuple[FlatRecord, bytes, bytes] | None = None

    def pack(
        self, args: Sequence[Any], kwargs: dict[str, Any], limits: Limits = DEFAULT_LIMITS
    ) -> bytes:
        """Return the stored form of a call, or raise `InvalidValue` if it does not fit."""
        form = (len(args), *kwargs) if kwargs else len(args)
        if form == 1 and self._record_call is not None:
            record, before, after = self._record_call
            if data := record.write(args[0], limits):
                return before + data + after
        plans = self._plans.get(form) or self._plan(form)
        values = (*args, *kwargs.values()) if kwargs else args
        slots, names = plans[0] if len(plans) == 1 else _choose(plans, values, limits)
        data = pack_small(args, kwargs, names, limits)
        if data is not None:
            for index, value in enumerate(values):
                slot = slots[index]
                if type(value) not in slot.exact:
                    if slot.intake.builds:
                        break
                    rebuild(slot.intake.given, value, slot.label)  # A scalar is its own tree.
            else:
                return data
        given, settled = _write_each(slots, values, limits)
        return join_settled(given, settled, kwargs, names)

    def admit(self, data: bytes, limits: Limits) -> bytes:
        """Do what `pack` would have for a call whose sender did not have the code.

        Any other call is only checked to fit.
        """
        call = load(data)
        if not is_unvalidated(call):
            self.unpack(data)
            return data
        args, kwargs, _ = split_call(call)
        slots, names = self._fit(args, kwargs, [])[2]
        given, settled = _write_each(slots, [*args, *kwargs.values()], limits)
        return join_settled(given, settled, kwargs, names)

    def validates(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a constraint, a validator or a constructor has a say in a call that fits."""
        return not all(
            slot.intake.has_nothing_to_build(value)
            for plan in self._plan(_form(args, kwargs))
            for slot, value in zip(plan.slots, (*args, *kwargs.values()), strict=True)
        )

    def unpack(self, data: bytes) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments of a stored call, rebuilt from their annotations.

        An argument whose parameter has moved is moved with it. Only an activity's may so become a
        keyword, since workflows and their handlers are called by position.
        """
        if (known := self._scalar_calls.get(data[:2])) and data.endswith(known[0]):
            try:
                args = unpackb(data[1 : -len(known[0])])
                if all(map(operator.contains, known[1], map(type, args))):
                    return args, {}
            except (ValueError, TypeError):
                pass  # It is something that only `load` can read, or explain.
        if self._record_call is not None:
            record, before, after = self._record_call
            is_framed = data.startswith(before) and data.endswith(after)
            if is_framed and (value := record.read(data[len(before) : -len(after)])) is not None:
                return [value], {}
        call = load(data)
        args, kwargs, names = split_call(call)
        if len(call) == 4 and is_unvalidated(call):
            return self.unpack(self.admit(data, NO_LIMITS))
        plans = self._plans.get((len(args), *kwargs) if kwargs else len(args))
        if plans is not None and (plans[0].names == names or (not names and len(plans) == 1)):
            slots = plans[0].slots
        else:
            args, kwargs, (slots, _) = self._fit(args, kwargs, names)
        for index, node in enumerate(args):
            slot = slots[index]
            if type(node) not in slot.exact:
                args[index] = rebuild(slot.intake.stored, node, slot.label)
        if kwargs:
            for (key, node), slot in zip(kwargs.items(), slots[len(args) :], strict=True):
                if type(node) not in slot.exact:
                    kwargs[key] = rebuild(slot.intake.stored, node, slot.label)
        return args, kwargs

    @functools.cached_property
    def pack_result(self) -> Callable[[object, Limits], bytes]:
        """Gives the stored form of a result, with a record in the place of a dict for one."""
        return self._result.store_result if self._result.builds else encode

    @functools.cached_property
    def read_result(self) -> Callable[[bytes], Any]:
        """Gives a stored result, rebuilt from the return annotation."""
        return reader_of(self._result.stored, f"{self.name}: result")

    @functools.cached_property
    def _result(self) -> Intake:
        hint = self._fn if isinstance(self._fn, type) else self.parameters.returns
        return Intake(self.scope.names, self._returns() if self._returns else hint, checks=False)

    @functools.cached_property
    def first_intake(self) -> Intake:
        """How the function takes an only argument."""
        return self._plan(1)[0].slots[0].intake

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope(names_of_function(self._fn, self._namespace))

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self._fn, self._skip)

    def _fit(
        self, args: list[Any], kwargs: dict[str, Any], names: list[str]
    ) -> tuple[list[Any], dict[str, Any], _Plan]:
        """Return a stored call as the function takes it now, and where its arguments go."""
        named = self.parameters.named
        try:
            plans = self._plan(_form(args, kwargs))
        except InvalidValue:
            if not names:
                raise
            plans = []
        plans = [each for each in plans if not has_moved(names, each.names, named)]
        if not plans:
            try:
                args, moved = self.parameters.rearrange(args, kwargs, names)
            except TypeError as error:
                raise self._refusal(error) from None
            if not self._trusted and (stranded := moved.keys() - kwargs.keys()):
                raise self._refusal(f"{min(stranded)!r} can no longer be given by position")
            kwargs = moved
            plans = self._plan(_form(args, kwargs))
        plan = plans[0] if len(plans) == 1 else _choose(plans, [*args, *kwargs.values()], NO_LIMITS)
        return args, kwargs, plan

    def _plan(self, form: _Form) -> list[_Plan]:
        if form in self._plans:
            return self._plans[form]
        count, *keywords = (form,) if isinstance(form, int) else form
        check_keywords(keywords)
        try:
            bindings = self.parameters.bindings(count, keywords)
        except TypeError as error:
            raise self._refusal(error) from None
        bindings.sort(key=lambda each: (each.changes, sum(map(self._is_unchecked, each.takers))))
        if not self._trusted:
            bindings = self._cautious(bindings, count, keywords)
        plans = [self._plan_of(each, count, keywords) for each in bindings]
        if len(self._plans) < _MAX_FORMS:
            self._plans[form] = plans
            if len(plans) == 1 and not keywords:
                self._note_short_ways(plans[0])
        return plans

    def _note_short_ways(self, plan: _Plan) -> None:
        before, between, after = framing(len(plan.slots), 0, tuple(plan.names), 0)
        if all(kinds := [slot.exact for slot in plan.slots]):
            self._scalar_calls[before] = (between + after, kinds)
        if len(plan.slots) == 1 and (record := plan.slots[0].intake.flat) is not None:
            self._record_call = (record, before, between + after)

    def _cautious(self, bindings: list[Binding], count: int, keywords: list[str]) -> list[Binding]:
        """Keep those that assume the least of a wrapper, and excuse no missing or stray data."""
        kept, problem = [], "too many arguments"
        for binding in (each for each in bindings if each.changes == bindings[0].changes):
            takers = binding.takers
            stray = [key for key, each in zip(keywords, takers[count:], strict=True) if not each]
            missing = [
                each.name
                for each in binding.injected
                if not self._is_unchecked(each) and self._shape(each).class_name is None
            ]
            if missing:
                problem = f"missing a required argument: {missing[0]!r}"
            elif self.parameters.declares(takers[:count].count(None), stray):
                kept.append(binding)
        if not kept:
            raise self._refusal(problem)
        return kept

    def _plan_of(self, binding: Binding, count: int, keywords: list[str]) -> _Plan:
        names = [
            "" if taker is None or taker.kind is taker.VAR_POSITIONAL else taker.name
            for taker in binding.takers[:count]
        ]
        labels = [name or place for place, name in enumerate(names, 1)] + keywords
        slots = [
            _Slot(intake.given.exact, intake, f"{self.name}: argument {label!r}")
            for intake, label in zip(map(self._intake, binding.takers), labels, strict=True)
        ]
        while names and not names[-1]:
            names.pop()
        return _Plan(slots, names)

    def _intake(self, parameter: inspect.Parameter | None) -> Intake:
        return _UNTYPED if parameter is None else self._intakes[parameter.name]

    def _shape(self, parameter: inspect.Parameter | None) -> Shape:
        return self._intake(parameter).stored

    def _is_unchecked(self, parameter: inspect.Parameter | None) -> bool:
        return self._shape(parameter).exact == LEAVES

    @functools.cached_property
    def _intakes(self) -> dict[str, Intake]:
        return {
            each.name: Intake(self.scope.names, each.annotation, allows_none=each.default is None)
            for each in self.parameters.all
        }

    def _refusal(self, problem: object) -> InvalidValue:
        shown = ", ".join(each.name for each in self.parameters.all)
        return InvalidValue(f"{self.name}({shown}) cannot take this call: {problem}")


class UnknownSignature(Signature):
    """For code that only another process has."""

    def pack(
        self, args: Sequence[Any], kwargs: dict[str, Any], limits: Limits = DEFAULT_LIMITS
    ) -> bytes:
        return pack_unvalidated(args, limits, kwargs)


def _form(args: Sequence[Any], kwargs: dict[str, Any]) -> _Form:
    return (len(args), *kwargs) if kwargs else len(args)


def _choose(plans: list[_Plan], values: Sequence[Any], limits: Limits) -> _Plan:
    """Return the likeliest plan that the values fit. If there is none, the first says why."""
    fitting = []
    for plan in plans:
        try:
            parts, _ = _write_each(plan.slots, values, limits)
        except InvalidValue:
            continue
        # A record that would arrive as a dict has more likely been put in the wrong place.
        pairs = zip(parts, plan.slots, strict=True)
        if not any(
            slot.intake.stored is ANY and any(named_within(load(part))) for part, slot in pairs
        ):
            return plan
        fitting.append(plan)
    return (fitting or plans)[0]


def _write_each(
    slots: list[_Slot], values: Sequence[Any], limits: Limits
) -> tuple[list[bytes], list[bytes]]:
    """Return the bytes of each argument as it is given, and as it is to be stored."""
    given, settled = [], []
    for index, value in enumerate(values):
        _, intake, label = slots[index]
        data, stored = intake.store(value, label, limits)
        given.append(data)
        settled.append(stored)
    return given, settled
