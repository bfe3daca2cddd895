"""Where the exceptions of a run came from, so that a retry knows which step to take again."""

from __future__ import annotations

import attrs

from aion_actors.model.errors import StoredTraceback, members_of

_REMEMBERED = 64


@attrs.define
class ExceptionOrigin:
    cause_seq: int | None = None
    """The arrival that the exception was made of."""
    cleaned_up: bool = False
    """Whether steps were taken while it was being handled."""


class ExceptionOrigins:
    """The origins of the latest exceptions. An attribute would be stored along with a failure."""

    __slots__ = ("_known",)

    def __init__(self) -> None:
        self._known: dict[int, tuple[BaseException, ExceptionOrigin]] = {}

    def of(self, error: BaseException) -> ExceptionOrigin:
        known = self._known
        # Not the group itself, since `except*` makes new groups of the same members.
        error = members_of(error)[0]
        known[id(error)] = entry = known.pop(id(error), None) or (error, ExceptionOrigin())
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        return entry[1]

    def follow(self, error: BaseException) -> ExceptionOrigin:
        """The origin of `error`, and of those that it was raised from or while handling.

        A group goes back to the earliest cause of its members, so that all are taken again.
        """
        return self._follow(error, set())

    def _follow(self, link: BaseException | None, seen: set[int]) -> ExceptionOrigin:
        whole = ExceptionOrigin()
        while link is not None and id(link) not in seen:
            seen.add(id(link))
            if isinstance(link, BaseExceptionGroup):
                origins = [self._follow(each, seen) for each in members_of(link)]
            else:
                origins = [entry[1]] if (entry := self._known.get(id(link))) else []
            causes = (each.cause_seq for each in origins if each.cause_seq)
            whole.cause_seq = min(causes, default=whole.cause_seq)
            whole.cleaned_up |= any(each.cleaned_up for each in origins)
            cause = None if isinstance(link.__cause__, StoredTraceback) else link.__cause__
            link = cause or link.__context__
        return whole
