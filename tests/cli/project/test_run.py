import signal

import pytest

from tests.cli.project.support import (
    line_of,
    serving,
    wait_until_held,
    write_module,
    write_project,
)
from tests.cli.support import aion, error_of, interrupt_another_thread, json_of, output_of, started
from tests.support import PATIENCE_SECONDS


def test_with_no_config_it_runs_in_memory_and_stdout_has_only_the_result(tmp_path):
    write_module(tmp_path)
    done = aion("run", "flows:echo", f'[{2**80}, "\\u001b[2J"]', cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, f'[{2**80},"\\u001b[2J"]\n')
    assert "nothing is kept" in done.stderr
    assert "noise" in done.stderr
    assert not list(tmp_path.glob("*.aion"))


def test_a_file_is_run_with_its_other_workflows_and_its_worker_processes(tmp_path):
    (tmp_path / "jobs").mkdir()
    code = """
        @aion.activity(executor="process")
        def double(number: int) -> int:
            print("noise")
            return 2 * number

        @aion.workflow
        async def child(ctx, number: int) -> int:
            return await ctx.run(double, number)

        @aion.workflow(name="top")
        async def parent(ctx, number: int) -> int:
            return await ctx.spawn(child, number)
    """
    write_module(tmp_path / "jobs", code, "my-flows")
    assert json_of("run", "jobs/my-flows.py:top", -21, cwd=tmp_path) == -42


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_the_same_id_carries_on_after_a_kill(tmp_path, number, code):
    write_project(tmp_path, config="[engine]\nshutdown_grace = 0")
    command = ("run", "flows.py:slow", "--id", "a")
    with started(*command, cwd=tmp_path) as process:
        wait_until_held(tmp_path, "second")
        process.send_signal(number)
        assert process.wait() == code
        assert code < 0 or "--id a to carry on" in process.stderr.read()
    (tmp_path / "second.go").touch()
    assert int(output_of(*command, cwd=tmp_path)) != process.pid
    assert (tmp_path / "first").read_text() == "x"


def test_ctrl_c_ends_the_wait_whichever_thread_receives_it(tmp_path):
    write_project(tmp_path, config="[engine]\nshutdown_grace = 0")
    with started("run", "flows.py:slow", cwd=tmp_path) as process:
        wait_until_held(tmp_path, "second")
        interrupt_another_thread(process)
        assert process.wait(PATIENCE_SECONDS) == 130


def test_a_timeout_says_how_to_carry_on(tmp_path):
    write_module(tmp_path)
    command = ("run", "flows:greet", "hi", "--store", "s", "--id", "a b", "--timeout", "10ms")
    assert "--id 'a b' to carry on" in error_of(*command, code=5, cwd=tmp_path)


def test_beside_a_serving_engine_that_one_runs_it_or_is_said_to_lack_it(tmp_path):
    write_project(tmp_path)
    write_module(tmp_path, "@aion.workflow\nasync def unknown(ctx): pass", "more")
    (tmp_path / "second.go").touch()
    with serving(cwd=tmp_path) as (server, _):
        assert json_of("run", "flows:slow", cwd=tmp_path) == server.pid
        assert "has not loaded workflow 'unknown'" in error_of("run", "more:unknown", cwd=tmp_path)


@pytest.mark.parametrize(("error", "code"), [("aion.Failure", 3), ("KeyError", 4)])
def test_a_run_that_goes_wrong_has_its_own_exit_code(tmp_path, error, code):
    write_module(tmp_path, f"@aion.workflow\nasync def bad(ctx): raise {error}('why')")
    done = aion("run", "flows:bad", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (code, "")
    assert done.stderr.splitlines()[-1].startswith("aion: workflow ")
    assert "why" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["flows"], "as in flows:echo"),
        (["flow:echo"], "no module 'flow'"),
        (["flows:ecko"], "'echo'"),
        (["a/b.py:echo"], "no Python file a/b.py"),
        (["flows:greet", "1"], "greeting"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_store(tmp_path, words, problem):
    write_module(tmp_path)
    assert problem in error_of("run", *words, "--store", "s", cwd=tmp_path)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("command", "line"),
    [(["run", "flows:a"], "import nowhere"), (["serve"], "def broken(:"), (["check"], "1 / 0")],
)
def test_an_import_error_names_its_file_and_line(tmp_path, command, line):
    file = write_project(tmp_path, line)
    assert line_of(file, line) in error_of(*command, cwd=tmp_path)
