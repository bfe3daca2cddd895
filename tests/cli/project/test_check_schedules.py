import json

import pytest

import aion_actors
from tests.cli.project.support import write_project
from tests.cli.support import aion


@aion_actors.workflow
async def bill(ctx, amount, fee): ...


@pytest.mark.slow
@pytest.mark.parametrize(("parameters", "code"), [("fee, amount", 0), ("cost, amount", 4)])
def test_a_schedule_whose_arguments_no_longer_fit_is_reported(tmp_path, parameters, code):
    with aion_actors.Engine(tmp_path / "s.aion", [bill]) as engine:
        engine.schedules.create("monthly", bill, 100, 5, every="30d")
    write_project(tmp_path, f"@aion.workflow\nasync def bill(ctx, {parameters}): ...\n")
    done = aion("check", "--json", cwd=tmp_path)
    problems = json.loads(done.stdout)["schedules"]
    assert done.returncode == code
    assert "an argument for 'fee'" in problems["monthly"] if code else problems == {}
