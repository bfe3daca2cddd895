"""Running a workflow with a crash at each of its commits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from aion_actors.history.reading import current_stream, event_at
from aion_actors.model.codec import same_value
from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import (
    Closed,
    Deadlock,
    InvalidValue,
    NotRunning,
    WorkflowFailed,
    WorkflowStalled,
)
from aion_actors.model.limits import check_name
from aion_actors.runtime.exits import brief
from aion_actors.testing.crash_report import Crash, CrashReport, Difference, Outcome, Repeat
from aion_actors.testing.crashing_engine import CrashingEngine
from aion_actors.testing.histories import Workflows
from aion_actors.testing.mocks import AnyActivity, Fake
from aion_actors.workflow.definition import WorkflowCode, definition_of

MockTable = Mapping[AnyActivity, Fake]


class _Signal(NamedTuple):
    name: str
    payload: Any = None
    at: Any = 0


def crash_test(
    workflow: WorkflowCode[Any],
    /,
    *args: Any,
    workflows: Workflows = (),
    mocks: MockTable | Callable[[], MockTable] | None = None,
    signals: Iterable[str | tuple[Any, ...]] = (),
    id: str = "crash-test",
    headers: Mapping[str, str] | None = None,
    setup: Callable[[], object] | None = None,
    **options: Any,
) -> CrashReport:
    """Run a workflow once cleanly, then with a crash just before and just after each commit.

    After each crash a new engine carries on from what was durable, so the cost grows with the
    square of the number of commits. To make the passes comparable, they share their seeds, `Retry`
    has no jitter, and attempts begin one at a time in the test's process. A tenacity policy with a
    random wait still gives each pass its own times.

    Args:
        workflow: The workflow to test.
        *args: Its arguments.
        workflows: The children and entities that it needs.
        mocks: A dict from activity to fake, or a function that makes one for each pass.
        signals: Each a name, ``(name, payload)`` or ``(name, payload, time since the start)``. They
            are sent in order, each once the run has settled, and take effect once.
        id: The workflow id.
        headers: The run's headers.
        setup: A function to call before each pass.
        **options: Those of `VirtualEngine`.

    Raises:
        ~aion_actors.WorkflowStalled: If the clean pass stalls.
        Deadlock: If the clean pass cannot end.
        NonDeterminism: If the clean pass does not replay.
    """
    name, script = definition_of(workflow).name, _signals(signals)
    if not isinstance(workflows, Iterable) or isinstance(workflows, str):
        raise InvalidValue(f"workflows must be a list of workflows, not {brief(workflows)}")
    if setup is not None and not callable(setup):
        raise InvalidValue(f"setup must be a function of no arguments, not {brief(setup)}")
    code, options = [workflow, *workflows], {"seed": 0, **options}

    def one_pass(crash: Crash | None) -> tuple[CrashingEngine, Outcome, bytes | None]:
        if setup is not None:
            setup()
        table = mocks() if callable(mocks) else mocks
        # After a crash, code that does not replay is a finding, and shows as a stall.
        own = options if crash is None else {**options, "check_replay": False}
        with CrashingEngine(crash, code, table, **own) as engine:
            outcome = _play(engine, workflow, args, id, headers, script, must_end=crash is None)
            engine.disarm()
            store = engine._gateway.store
            stream = current_stream(store, id)
            ending = event_at(store, stream, stream.status_seq)
            return engine, outcome, getattr(ending, "result_data", None)

    _, expected, expected_data = one_pass(None)
    report = CrashReport(name, expected, [], [], [])
    number = 0
    while True:
        number += 1
        for planned in (Crash(number, "before"), Crash(number, "after")):
            engine, outcome, data = one_pass(planned)
            if (crash := engine.crash) is None:
                if planned.when == "before":
                    return report
                continue
            report.crashes.append(crash)
            if (outcome.status, outcome.error) != (expected.status, expected.error) or (
                data and expected_data and not same_value(data, expected_data)
            ):
                report.differences.append(Difference(crash, outcome))
            report.repeats.extend(Repeat(*s, crash) for s, n in engine.calls.items() if n > 1)


def _play(
    engine: CrashingEngine,
    workflow: WorkflowCode[Any],
    args: tuple[Any, ...],
    id: str,
    headers: Mapping[str, str] | None,
    signals: list[_Signal],
    *,
    must_end: bool,
) -> Outcome:
    def surely(step: Callable[[], Any]) -> Any:
        """Repeat a step that a crash may have undone, as a careful caller would."""
        while True:
            try:
                value = step()
            except Closed:
                if not engine.recover():
                    raise
            else:
                if not engine.recover():
                    return value

    def send(number: int, signal: _Signal) -> None:
        engine.advance(max(start + timedelta(seconds=signal.at), engine.now))
        with contextlib.suppress(NotRunning):
            run.signal(signal.name, signal.payload, key=f"crash-test-{number}")

    def finish() -> Outcome:
        try:
            outcome = Outcome("completed", run.result())
        except (WorkflowFailed, WorkflowStalled, Deadlock) as error:
            if must_end and not isinstance(error, WorkflowFailed):
                raise
            outcome = Outcome(str(run.status()), error=str(error).splitlines()[0])
        engine.settle()
        return outcome

    start = engine.now
    run = surely(lambda: engine.start(workflow, *args, id=id, headers=headers))
    for number, signal in enumerate(signals):
        surely(functools.partial(send, number, signal))
    outcome: Outcome = surely(finish)
    return outcome


def _signals(given: Iterable[str | tuple[Any, ...]]) -> list[_Signal]:
    form = "a list of names, (name, payload) or (name, payload, time since the start)"
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping):
        raise InvalidValue(f"signals must be {form}, not {brief(given)}")
    found = []
    for each in given:
        parts = (each,) if isinstance(each, str) else each
        if not isinstance(parts, tuple | list) or not 1 <= len(parts) <= 3:
            raise InvalidValue(f"signals must be {form}, and one is {brief(each)}")
        name, payload, at = _Signal(*parts)
        found.append(_Signal(check_name(name, "signal name"), payload, to_seconds(at, "its time")))
    return found
