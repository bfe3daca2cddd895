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
    """A moment at which `crash_test` killed the engine.

    Attributes:
        commit: The number of a commit, from 1.
        when: Whether the crash was just ``"before"`` or just ``"after"`` that became durable.
    """

    commit: int
    when: Literal["before", "after"]
    events: tuple[str, ...] = ()
    """The class names of the events in that commit."""

    def __str__(self) -> str:
        held = ", ".join(dict.fromkeys(self.events))
        return f"{self.when} commit {self.commit}" + (f" ({held})" if held else "")


@attrs.frozen
class Outcome:
    """How one pass of `crash_test` ended.

    Attributes:
        status: The run's status, which is ``"running"`` if it could not go on.
        result: What the run returned, if it completed.
        error: What went wrong, if it did not.
    """

    status: str
    result: Any = None
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.status}: {self.error or _SHORT.repr(self.result)}"


@attrs.frozen
class Difference:
    """A ``crash`` after which the run's ``outcome`` was not the one that it has without a crash."""

    crash: Crash
    outcome: Outcome


@attrs.frozen
class Repeat:
    """An attempt whose code was called again, with the same key, because of a crash.

    Attributes:
        activity: The activity's name.
        workflow_id: The run that called it.
        idempotency_key: The key that both calls had.
        attempt: The attempt's number.
        crash: The `Crash` that caused it.
    """

    activity: str
    workflow_id: str
    idempotency_key: str
    attempt: int
    crash: Crash


@attrs.frozen(repr=False)
class CrashReport:
    """What `crash_test` found. It is true if it is `ok`, and printing it shows every finding.

    Attributes:
        workflow: The workflow's name.
        crashes: Each `Crash` that was tried.
        differences: A `Difference` for each crash that changed the outcome.
        repeats: A `Repeat` for each attempt that ran twice.
    """

    workflow: str
    expected: Outcome
    """How the pass without a crash ended."""
    crashes: list[Crash]
    differences: list[Difference]
    repeats: list[Repeat]

    @property
    def ok(self) -> bool:
        """Whether every crash left the outcome the same. Repeats are expected, and do not count."""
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
