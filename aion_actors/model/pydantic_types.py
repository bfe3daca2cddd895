"""Having pydantic validate, dump and load what is its own.

It is imported only once a class or an annotation of the program has shown that it is in use.
"""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

from aion_actors.model.caching import by_annotation
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.value_format import LEAVES, MASK, Secret

Validate = Callable[[Any], Any]
"""Returns what pydantic makes of plain data, or raises `Misfit`."""

_MAX_ERRORS = 5


class Refused(Misfit):
    """pydantic has refused a value. `fields` names those at the top of it that it objected to."""

    fields: frozenset[Any] = frozenset()


def has_schema(cls: type) -> bool:
    """Whether `cls` tells pydantic how to treat it, as `HttpUrl` and `SecretStr` do."""
    return hasattr(cls, "__get_pydantic_core_schema__") or cls.__module__.startswith("pydantic")


def is_constraint(metadata: object) -> bool:
    """Whether pydantic acts on this part of an `Annotated`."""
    cls = metadata if isinstance(metadata, type) else type(metadata)
    return has_schema(cls) or any(base.__module__ == "annotated_types" for base in cls.__mro__)


def is_secret(cls: type) -> bool:
    """Whether `cls` is one of pydantic's secrets."""
    types = sys.modules.get("pydantic.types")
    names = ("Secret", "SecretStr", "SecretBytes")
    return any(issubclass(cls, getattr(types, name, ())) for name in names)


def own_secret(secret: Any) -> Secret[Any]:
    """Return the `Secret` to store for one of pydantic's, from which it can validate another."""
    value = secret.get_secret_value()
    if type(value) not in LEAVES and type(value) not in (list, dict):
        dumped = dump(value)
        value = value if dumped is None else dumped
    return Secret(value)


def validator(hint: Any) -> Validate | None:
    """Return what validates data as `hint`, or None if pydantic cannot, or is not installed."""
    adapter = _adapter(hint)
    if adapter is None:
        return None
    return lambda data: _validate(_validator_of(adapter), [data], depth=1)[0]


def constraints_validator(metadata: tuple[Any, ...]) -> Validate | None:
    """Return what applies the metadata of an `Annotated` whose type pydantic does not know."""
    return validator(Annotated[(Any, *metadata)])


def validate_record(cls: Any, data: Any) -> Any:
    """Return the model or pydantic dataclass that plain data stands for, or raise `Misfit`."""
    # History shows fields by their names, and what it shows can be given back.
    return _validate(_validator_of(cls), data, by_name=True)


def dump(value: Any) -> Any:
    """Return pydantic's JSON form of a value, or None if it has none that it can load again."""
    adapter = _adapter(type(value))
    if adapter is None:
        return None
    return _reloadable(
        value,
        lambda each: adapter.dump_python((each,), mode="json", round_trip=True)[0],
        lambda data: load(type(value), data),
    )


def load(cls: Any, data: Any) -> Any:
    """The inverse of `dump`. Raises `Misfit`."""
    validate = validator(cls)
    if validate is None:
        raise Misfit(f"should be {cls.__name__}, which is not registered and pydantic cannot load")
    return validate(data)


def dump_field(model: Any, name: str) -> Any:
    """Like `dump`, for a field whose type only the model's own serializers know."""

    def dump_as_field(value: Any) -> Any:
        holder = model.model_copy(update={name: value})
        if model.__pydantic_root_model__:
            return holder.model_dump(mode="json", round_trip=True)
        return holder.model_dump(mode="json", round_trip=True, include={name}, by_alias=False)[name]

    cls = type(model)
    return _reloadable(getattr(model, name), dump_as_field, lambda d: load_field(cls, name, d))


def load_field(cls: type, name: str, data: Any) -> Any:
    """The inverse of `dump_field`. Raises `Misfit`."""
    return _validate(_field_validator(cls, name), data)


def _reloadable(value: Any, dump: Callable[[Any], Any], load: Validate) -> Any:
    if inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, type):
        return None  # pydantic would store its name, and import that.
    try:
        data = dump(value)
        # Loading runs validators, which may change the value again; and a dump masks secrets.
        return data if dump(load(data)) == data and MASK not in repr(data) else None
    except Exception:
        return None


@by_annotation
def _adapter(hint: Any) -> Any:
    """It is for a tuple of one, since pydantic takes no config for a model or a dataclass."""
    try:
        import pydantic

        config = pydantic.ConfigDict(arbitrary_types_allowed=not isinstance(hint, type))
        adapter = pydantic.TypeAdapter(tuple[hint], config=config)
    except Exception:
        return None
    return adapter if getattr(adapter, "pydantic_complete", True) else None


@functools.lru_cache(maxsize=1024)
def _field_validator(cls: Any, name: str) -> Any:
    """One field's part of the model's validator, so that the other fields are left alone."""
    from pydantic_core import SchemaValidator, core_schema

    _validator_of(cls)
    schema = cls.__pydantic_core_schema__
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    while schema["type"] != "model-fields" and not schema.get("root_model"):
        schema = definitions[schema["schema_ref"]] if "schema_ref" in schema else schema["schema"]
    field = schema["schema"] if schema.get("root_model") else schema["fields"][name]["schema"]
    return SchemaValidator(core_schema.definitions_schema(field, list(definitions.values())))


def _validate(validator: Any, data: Any, depth: int = 0, **options: Any) -> Any:
    """`depth` counts the steps at the start of an error's path that are not the caller's."""
    from pydantic import ValidationError

    try:
        try:
            return validator.validate_python(_with_own_secrets(data), **options)
        except ValidationError as error:
            # In strict mode, pydantic takes the text of a date or of a UUID only as JSON.
            text = _as_json(data)
            if text is None or not any(map(_is_about_type, error.errors())):
                raise
            return validator.validate_json(text, **options)
    except ValidationError as error:
        # Its own message, and so its traceback, shows the input, in which there may be a secret.
        raise _misfit(error.errors(include_input=False), depth) from None
    except RecursionError:
        raise
    except Exception as error:
        raise Refused(f"was refused by a validator ({type(error).__name__}: {error})") from error


@functools.lru_cache(maxsize=1024)
def _validator_of(owner: Any) -> Any:
    """Return the validator of a class or of an adapter."""
    from pydantic import VERSION

    if tuple(map(int, VERSION.split(".")[:2])) < (2, 11):
        raise Misfit(f"can be validated only by pydantic 2.11 or later, and this is {VERSION}")
    is_class = isinstance(owner, type)
    schema = owner.__pydantic_core_schema__ if is_class else owner.core_schema
    if "<function import_string " in repr(dict(schema)):
        raise Misfit("has an ImportString in its type, and stored data may not name code to import")
    return owner.__pydantic_validator__ if is_class else owner.validator


def _is_about_type(error: Any) -> bool:
    return bool(error["type"].endswith("_type") or error["type"] == "is_instance_of")


def _as_json(data: Any) -> str | None:
    try:
        return json.dumps(data)
    except (TypeError, ValueError):
        return None


def _with_own_secrets(data: Any) -> Any:
    """Return plain data with one of pydantic's secrets in the place of each of ours."""
    kind = type(data)
    if kind is Secret:
        import pydantic

        value = data.get_secret_value()
        classes: dict[type, Any] = {str: pydantic.SecretStr, bytes: pydantic.SecretBytes}
        return classes.get(type(value), pydantic.Secret)(value)
    if kind is dict:
        return {key: _with_own_secrets(item) for key, item in data.items()}
    return kind(map(_with_own_secrets, data)) if kind in (list, tuple) else data


def _misfit(errors: list[Any], depth: int) -> Misfit:
    def path(error: Any) -> list[str]:
        return [
            f".{step}" if type(step) is str and step.isidentifier() else f"[{brief(step)}]"
            for step in error["loc"][depth:]
        ]

    if len(errors) == 1:
        misfit = Refused(f"is not valid: {errors[0]['msg']}")
        misfit.steps = path(errors[0])[::-1]
    else:
        shown = [f"{''.join(path(e))}: {e['msg']}".lstrip(".: ") for e in errors[:_MAX_ERRORS]]
        more = f"; and {len(errors) - _MAX_ERRORS} more" if len(errors) > _MAX_ERRORS else ""
        misfit = Refused(f"is not valid: {'; '.join(shown)}{more}")
    misfit.fields = frozenset(step for error in errors for step in error["loc"][depth : depth + 1])
    return misfit
