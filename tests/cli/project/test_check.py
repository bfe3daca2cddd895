import json

import pytest

from aion_actors import Client
from tests.cli.project.support import line_of, serving, write_project
from tests.cli.support import aion, error_of, json_of, on_terminal, output_of, unstyled
from tests.support import wait_for

COMMON = """
@aion.activity
def charge(name: str) -> None:
    mark("ran")

@aion.activity
def ship(name: str) -> None:
    mark("ran")

class Counter(aion.Entity):
    state: int
    async def init(self, ctx):
        self.state = 0
    async def handle_cast(self, ctx, message):
        self.state += 1
"""
STEP, WAIT = "await ctx.run(charge, 'a')", "await ctx.receive('go')"
CHANGED = {
    "same": STEP,
    "swapped": "await ctx.run(ship, 'a')",
    "argument": "await ctx.run(charge, 'b')",
    "early": "return",
    "crashes": "print('noise'); {}['key']",
    "spins": "while True: pass",
    "blocks": "import threading; threading.Event().wait()",
    "circles": "await (done := ctx.run(charge, 'a'))\n    while True: await done",
}


def workflow(name, *lines, version=1):
    head = f"@aion.workflow(name={name!r}, version={version})\nasync def {name}_{version}(ctx):\n"
    return head + "".join(f"    {line}\n" for line in lines)


BEFORE = COMMON + "".join(
    [
        *(workflow(name, STEP, WAIT) for name in (*CHANGED, "gone", "bumped")),
        *(workflow(name, STEP, "1 / 0") for name in ("stuck", "mended")),
        workflow("done", "pass"),
    ]
)
AFTER = COMMON + "".join(
    [
        *(workflow(name, line, WAIT) for name, line in CHANGED.items()),
        workflow("bumped", "pass", version=2),
        workflow("stuck", STEP, "1 / 0"),
        workflow("mended", STEP, "await ctx.run(ship, 'c')"),
        workflow("fresh", "raise OSError('first turn')"),
    ]
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Runs of the code before, with the code after on disk, and no engine."""
    folder = tmp_path_factory.mktemp("check")
    write_project(folder, BEFORE)
    with Client(folder / "s.aion") as client:
        with serving("--log-level", "critical", cwd=folder) as (server, _):
            runs = [client.start(name, id=name) for name in (*CHANGED, "gone", "bumped")]
            runs.append(client.start("swapped", id="[b]paused"))
            for run in runs:
                wait_for(lambda run=run: [x.kind for x in run.describe().waiting_for] == ["signal"])
            runs[-1].pause()
            for name in "stuck", "mended":
                run = client.start(name, id=name)
                wait_for(lambda run=run: run.status() == "stalled")
            client.start("done", id="done").result()
            client.entity("Counter", "a").cast(1)
            server.terminate()
            server.wait()
        for name in "same", "fresh", "bumped", "unheard":
            client.start(name, id=f"reserved {name}")
        client.start("same", "surplus", id="reserved misfit")
    (folder / "ran").unlink()
    write_project(folder, AFTER)
    return folder


@pytest.fixture(scope="module")
def checked(project):
    """The report of a whole check, which leaves the store as it was and runs no activity."""
    before = (project / "s.aion/data.mdb").read_bytes()
    done = aion("check", "--json", "--max-turn-time", "300ms", cwd=project)
    assert (done.returncode, done.stderr) == (4, "noise\n")
    assert (project / "s.aion/data.mdb").read_bytes() == before
    assert not (project / "ran").exists()
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def problems(checked):
    return {each["id"]: each["problem"] for each in checked["findings"]}


def test_every_run_that_would_not_go_on_is_reported(checked, problems):
    assert {id: each["kind"] for id, each in problems.items()} == {
        **dict.fromkeys(["swapped", "argument", "early", "[b]paused"], "mismatch"),
        **dict.fromkeys(["crashes", "stuck", "reserved fresh"], "crash"),
        **dict.fromkeys(["spins", "blocks", "circles"], "never_yields"),
        **dict.fromkeys(["gone", "bumped", "reserved unheard"], "not_loaded"),
        "reserved misfit": "cannot_run",
    }
    assert (checked["ok"], checked["checked"], checked["fixed"]) == (False, 19, ["mended"])


@pytest.mark.parametrize(
    ("id", "expected", "actual"),
    [
        ("swapped", "activity 'charge'", "activity 'ship'"),
        ("argument", "activity 'charge' with argument 'name' = 'a'", "'b'"),
        ("early", "activity 'charge'", "the workflow's return"),
    ],
)
def test_a_mismatch_has_both_steps(problems, id, expected, actual):
    assert [problems[id][key] for key in ("step", "expected", "actual")] == [1, expected, actual]


@pytest.mark.parametrize("id", ["swapped", "argument", "crashes", "spins", "blocks", "circles"])
def test_a_problem_has_its_source_line(project, problems, id):
    line = line_of(project / "flows.py", CHANGED[id].splitlines()[-1])
    assert problems[id]["location"] == f"{line} in {id}_1"


def test_a_run_that_would_stall_again_is_said_to_and_can_be_allowed(project):
    done = aion("check", "stuck", "same", "done", cwd=project)
    assert done.returncode == 4
    first, why, _, summary = done.stdout.splitlines()
    assert first == "stuck (stuck version 1): crash, already stalled and would stall again"
    assert why == "  ZeroDivisionError: division by zero"
    assert summary == (
        "Checked 2 open runs: 1 would not go on (1 already stalled). Left out 1 that had ended."
    )
    assert json_of("check", "--type", "stuck", "--allow-stalled", cwd=project)["checked"] == 1


def test_a_terminal_gets_a_bar_and_ids_as_text(project):
    screen = unstyled(on_terminal("check", "--type", "swapped", cwd=project))
    assert "Replaying" in screen
    assert "[b]paused (swapped version 1): mismatch" in screen


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--type", "swaped"], "'swapped'"),
        (["nobody"], "'nobody'"),
        (["--store", "no"], "no"),
        (["same", "--type", "swapped"], "nothing to check"),
    ],
)
def test_a_mistyped_name_does_not_pass_for_a_clean_check(project, words, problem):
    assert problem in error_of("check", *words, cwd=project)
    assert not (project / "no").exists()


def test_beside_a_live_engine_a_reserved_start_takes_the_stored_route(tmp_path):
    code = COMMON + workflow("flow", STEP, WAIT) + workflow("flow", "1 / 0", version=2)
    write_project(tmp_path, code)
    with Client(tmp_path / "s.aion") as client:
        with serving(cwd=tmp_path):
            client.route("flow", 1)
            client.start("flow")
            assert output_of("check", cwd=tmp_path) == "Checked 1 open run: no problems.\n"
        client.start("flow")
    assert json_of("check", cwd=tmp_path)["checked"] == 2


def test_an_argument_that_reads_like_the_message_is_reported_whole(tmp_path):
    was, now = "a, but the code took b", "c. A loop over a set"
    write_project(tmp_path, COMMON + workflow("flow", f"await ctx.run(charge, {was!r})", "1 / 0"))
    assert aion("run", "flows:flow", cwd=tmp_path).returncode == 4
    write_project(tmp_path, COMMON + workflow("flow", f"await ctx.run(charge, {now!r})"))

    (finding,) = json_of("check", "--allow-stalled", cwd=tmp_path)["findings"]

    assert finding["problem"]["expected"] == f"activity 'charge' with argument 'name' = {was!r}"
    assert finding["problem"]["actual"] == repr(now)
