"""``aion fork``."""

import aion_actors as aion
from tests.cli.support import error_of, output_of
from tests.engine.test_fork import result, steps


def test_it_prints_the_forks_id_and_describe_names_the_original(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    with aion.Engine(tmp_path / "test.aion", [steps], shutdown_grace=0) as engine:
        result(run := engine.start(steps, ["a", "b"], id="run"))
        assert output_of("fork", "run", "--from-seq", 5, "--id", "new", cwd=tmp_path) == "new\n"
        assert [each[0] for each in result(engine.get("new"))] == ["run", "new", "new"]
        told = output_of("describe", "new", cwd=tmp_path)
        assert f"run, run {run.run_id}, before event 5" in told
        assert "from 1 to 8" in error_of("fork", "run", "--from-seq", 9, cwd=tmp_path)
