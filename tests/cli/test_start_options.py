"""The options of ``aion start``, and ``aion signal --hold``."""

import json

import aion_actors as aion
from aion_actors import events
from tests.cli.support import error_of, json_of, output_of
from tests.sharing.test_starts_by_id import ONE, WORKFLOWS, under_way
from tests.support import events_of


def test_starts_are_signalled_reused_debounced_and_queued(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    here = {"cwd": tmp_path}
    with aion.Engine(tmp_path / "test.aion", WORKFLOWS, queues=[ONE], shutdown_grace=0) as engine:
        assert "no workflow" in error_of("signal", "a", "item", **here)
        assert output_of("signal", "a", "item", 1, "--hold=1h", **here) == "holding item for a\n"
        start = ("start", "gather", "--id=a", "--wait")
        assert json.loads(output_of(*start, "x", 2, "--signal=item=2", **here)) == ["x", 1, 2]
        again = ("y", "--signal=item", "--key=k", "--reuse=ended")
        assert json.loads(output_of(*start, *again, **here)) == ["y", None]

        first = under_way(engine, "b")
        told = json_of(
            "start", "gather", "z", "--id=b", "--debounce=1s", "--debounce-max=1m", **here
        )
        assert (told["status"], told["run_id"] == first.run_id) == ("queued", False)
        assert f"next run     {told['run_id']}" in output_of("describe", "b", **here)

        place = ("--queue=one", "--group=g", "--priority=-1", "--queue-timeout=1h", "--delay=1h")
        output_of("start", "gather", "w", "--id=c", *place, **here)
        (queued,) = events_of(engine.get("c"), events.WorkflowQueued)
        assert (queued.queue, queued.group, queued.priority, queued.is_delayed) == (
            "one",
            "g",
            -1,
            True,
        )
