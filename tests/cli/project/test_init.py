import shlex
import subprocess
import sys

from tests.cli.project.support import serving
from tests.cli.support import error_of, json_of, output_of


def test_the_steps_that_init_prints_work(tmp_path):
    printed = output_of("init", "my shop", cwd=tmp_path).splitlines()
    cd, pytest, run, start, serve, *rest = (shlex.split(x, comments=True) for x in printed[2:])
    folder = tmp_path / cd[1]
    tests = subprocess.run([sys.executable, "-m", *pytest], cwd=folder, capture_output=True)
    assert b"3 passed" in tests.stdout
    assert output_of(*run[1:], cwd=folder) == "teapot shipped\n"
    output_of(*start[1:], cwd=folder)
    with serving(*serve[2:], cwd=folder):
        stage, _, result = (output_of(*each[1:], cwd=folder) for each in rest)
    assert stage in ("charging\n", "awaiting approval\n")
    assert result == "piano shipped, approved by Ada\n"


def test_init_writes_nothing_where_one_of_its_files_is_taken(tmp_path):
    (tmp_path / "orders.py").write_text("mine")
    assert "already has orders.py" in error_of("init", cwd=tmp_path)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"orders.py": "mine"}


def test_init_keeps_a_gitignore(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    assert json_of("init", cwd=tmp_path) == {
        "folder": str(tmp_path),
        "created": ["aion.toml", "orders.py", "test_orders.py"],
        "kept": [".gitignore"],
    }
    assert (tmp_path / ".gitignore").read_text() == "mine"
