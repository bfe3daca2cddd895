"""An operator finds the message that has stalled a run, and gives it up."""

import re

import pytest

import aion_actors as aion
from tests.cli.support import error_of, output_of
from tests.engine.test_discard import Counter
from tests.support import PATIENCE_SECONDS


def test_describe_names_the_update_and_discard_frees_the_run(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    with aion.Engine(tmp_path / "test.aion", [Counter], shutdown_grace=0) as engine:
        run = engine.start(Counter, [], id="counter")
        with pytest.raises(aion.WorkflowStalled):
            run.update("add_later", "ten", timeout=PATIENCE_SECONDS)
        told = output_of("describe", "counter", cwd=tmp_path)
        assert "`aion discard counter EVENT`" in told
        [seq] = re.findall(r"unhandled +update add_later \(event (\d+)\)", told)
        assert "neither" in error_of("discard", "counter", 1, cwd=tmp_path)
        assert (
            output_of("discard", "counter", seq, cwd=tmp_path) == "discarded event 2 of counter\n"
        )
        assert run.update("add", "1", timeout=PATIENCE_SECONDS) == 1
