"""The engine's settings."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import attrs

from aion_actors.model.choices import boolean, nearest, whole_number
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


class SettingValues(TypedDict, total=False):
    """The keywords that `Engine` takes as settings."""

    max_resident: int
    hibernate_after: Duration
    activity_threads: int
    activity_processes: int
    offload_threads: int
    continue_after_events: int
    shutdown_grace: Duration
    worker_lease: Duration
    max_turn_time: Duration | None
    max_activity_crashes: int | Literal["infinity"] | None
    check_arguments: bool
    check_determinism: bool
    tracing: bool | TracerProvider
    max_value_bytes: int
    max_value_depth: int
    warn_events: int
    max_events: int
    max_pending_signals: int
    max_stream_bytes: int


@attrs.frozen
class Settings:
    """Checked settings. Durations are in seconds."""

    max_resident: int = 10_000
    hibernate_after: float = 60.0
    activity_threads: int = 32
    activity_processes: int = attrs.Factory(lambda: os.cpu_count() or 1)
    offload_threads: int = 32
    continue_after_events: int = 10_000
    shutdown_grace: float = 10.0
    worker_lease: float = 10.0
    max_turn_time: float | None = 10.0
    max_activity_crashes: int | None = 8
    check_arguments: bool = True
    check_determinism: bool = True
    tracing: bool | TracerProvider = False
    limits: Limits = attrs.Factory(Limits)


# Past these the store could not hold a value, or the decoder's stack could not read it back.
_CEILINGS = {
    "max_value_bytes": 1024**3,
    "max_value_depth": 200,
    "max_stream_bytes": 2**62,
    "max_events": 2**31,
    "continue_after_events": 2**31,
}


def check_settings(values: Mapping[str, object]) -> Settings:
    """Raise `InvalidValue` for an unknown setting or a bad value."""
    checked = {key: check_setting(key, value) for key, value in values.items()}
    limits = {key: checked.pop(key) for key in attrs.fields_dict(Limits) if key in checked}
    return Settings(limits=Limits(**limits), **checked)  # type: ignore[arg-type]


def check_setting(key: str, value: Any) -> object:
    if key not in SettingValues.__annotations__:
        hint = nearest(key, SettingValues.__annotations__)
        raise InvalidValue(f"there is no setting {key!r}; {hint}")
    if key in ("hibernate_after", "shutdown_grace"):
        return to_seconds(value, key)
    if key == "worker_lease":
        if not 0.1 <= (seconds := to_seconds(value, key)) <= 86_400:
            raise InvalidValue(f"worker_lease must be from 0.1 s to a day, not {value!r}")
        return seconds
    if key in ("max_turn_time", "max_activity_crashes") and value in (None, "infinity"):
        return None
    if key == "max_turn_time":
        if not (seconds := to_seconds(value, key)):
            raise InvalidValue('max_turn_time must be above zero; "infinity" turns it off')
        return seconds
    if key == "max_activity_crashes":
        return whole_number(value, key, least=2)
    if key in ("check_arguments", "check_determinism"):
        return boolean(value, key)
    if key == "tracing":
        return _check_tracing(value)
    return whole_number(value, key, most=_CEILINGS.get(key))


def _check_tracing(value: object) -> object:
    if value is False:
        return value
    try:
        from opentelemetry.sdk.trace import TracerProvider
    except ImportError:
        raise InvalidValue(
            "tracing needs OpenTelemetry; install it with: pip install 'aion-actors[otel]'"
        ) from None
    if value is not True and not isinstance(value, TracerProvider):
        raise InvalidValue(
            "tracing must be true, false or a TracerProvider of the OpenTelemetry SDK, "
            f"not {type(value).__name__}"
        )
    return value
