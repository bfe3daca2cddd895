"""Where the exceptions of a run came from, so that a retry knows which step to take again."""

from __future__ import annotations

import attrs

_REMEMBERED = 64


@attrs.define
class Trail:
    cause_seq: int | None = None
    """The arrival that the exception was made of."""
    cleaned_up: bool = False
    """Whether steps were taken while it was being handled."""


class Trails:
    """The trails of the latest exceptions. An attribute would be stored along with a failure."""

    __slots__ = ("_known",)

    def __init__(self) -> None:
        self._known: dict[int, tuple[BaseException, Trail]] = {}

    def of(self, error: BaseException) -> Trail:
        known = self._known
        known[id(error)] = entry = known.pop(id(error), None) or (error, Trail())
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        return entry[1]

    def follow(self, error: BaseException) -> Trail:
        """The trail of `error`, and of those that it was raised from or while handling."""
        whole, seen = Trail(), set()
        link: BaseException | None = error
        while link is not None and id(link) not in seen:
            seen.add(id(link))
            if (entry := self._known.get(id(link))) is not None:
                whole.cause_seq = entry[1].cause_seq or whole.cause_seq
                whole.cleaned_up |= entry[1].cleaned_up
            link = link.__cause__ or link.__context__
        return whole
