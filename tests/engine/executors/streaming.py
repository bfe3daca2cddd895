"""An activity that writes to a stream, and what holds of it on every executor."""

from pathlib import Path

import aion_actors as aion
from tests.engine.helpers import running
from tests.support import PATIENCE_SECONDS, wait_for


@aion.activity(retry=aion.Retry(2, initial=0))
def count_twice(go: Path):
    attempt = aion.current_activity()
    for number in range(300):
        attempt.stream("numbers").write(number)
    wait_for(go.exists)
    if attempt.attempt == 1:
        raise OSError("cut off")


def check_writes_arrive_in_order(open_engine, executor, folder, *, is_live):
    go = folder / "go"
    workflow = running(count_twice.options(executor=executor), go)
    with open_engine(workflow) as engine:
        run = engine.start(workflow)
        if is_live:
            assert next(run.stream("numbers", 299, timeout=PATIENCE_SECONDS)).value == 299
        go.touch()
        entries = list(run.stream("numbers", timeout=PATIENCE_SECONDS))
    assert entries.pop(300) == aion.StreamReset(301, tuple(range(1, 301)))
    assert [each.value for each in entries] == [*range(300)] * 2
