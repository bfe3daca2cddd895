"""What `crash_test` found."""

from __future__ import annotations

import reprlib
from typing import Any, Literal

import attrs

_SHORT = reprlib.Repr()
_SHORT.maxother = _SHORT.maxstring = 200
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = _SHORT.maxset = 20


@attrs.frozen
class Crash:
    """A moment to die at: just before or just after commit number `commit` is durable."""

    commit: int
    when: Literal["before", "after"]
    events: tuple[str, ...] = ()
    """The class names of the events in that commit."""

    def __str__(self) -> str:
        held = ", ".join(dict.fromkeys(self.events))
        return f"{self.when} commit {self.commit}" + (f" ({held})" if held else "")


@attrs.frozen
class Outcome:
    """How a pass ended. `status` is the run's, and is ``running`` if it could not go on."""

    status: str
    result: Any = None
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.status}: {self.error or _SHORT.repr(self.result)}"


@attrs.frozen
class Difference:
    """A crash after which the run ended otherwise than it does without one."""

    crash: Crash
    outcome: Outcome


@attrs.frozen
class Repeat:
    """An attempt whose code was called again, with the same key, because of a crash."""

    activity: str
    workflow_id: str
    idempotency_key: str
    attempt: int
    crash: Crash


@attrs.frozen(repr=False)
class CrashReport:
    """True if no crash changed the outcome. Repeats are to be expected, and do not count."""

    workflow: str
    expected: Outcome
    """That of the pass without a crash."""
    crashes: list[Crash]
    differences: list[Difference]
    repeats: list[Repeat]

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def result(self) -> Any:
        """What the pass without a crash returned."""
        return self.expected.result

    @property
    def repeated(self) -> set[str]:
        """The names of the activities that ran twice."""
        return {each.activity for each in self.repeats}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [
            f"{self.workflow}: {len(self.crashes)} crashes, "
            f"{len(self.differences) or 'none'} with a different outcome",
            f"  without a crash, {self.expected}",
        ]
        lines += [f"  after a crash {each.crash}, {each.outcome}" for each in self.differences]
        steps: dict[tuple[str, str], list[str]] = {}
        for each in self.repeats:
            moment = f"{each.crash.when} commit {each.crash.commit}"
            steps.setdefault((each.activity, each.idempotency_key), []).append(moment)
        lines += [
            f"  {name} ran twice with the key {key}, after a crash {' or '.join(moments)}"
            for (name, key), moments in steps.items()
        ]
        return "\n".join(lines)
