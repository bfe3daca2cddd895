import os
import re
import shutil
import subprocess
import sys

import pytest


def aion(*args, cwd):
    command = [sys.executable, "-m", "aion_actors", *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def figure(output, label):
    return int(re.search(rf"(\d+)  {label}", output)[1])


def check_manifest(path):
    tool = ["sha256sum"] if shutil.which("sha256sum") else ["shasum", "-a", "256"]
    subprocess.run([*tool, "-c", path], check=True, capture_output=True)


def test_the_demo_survives_its_kill_and_writes_a_manifest_that_checks(tmp_path):
    for number in range(300):
        path = tmp_path / "data" / f"folder{number % 12}" / f"file{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))

    done = aion("demo", "data", cwd=tmp_path)

    assert (done.returncode, done.stderr) == (0, "")
    before, after, twice = (
        figure(done.stdout, f"hashed {when}") for when in ("before", "after", "twice")
    )
    assert before == 150
    assert 1 <= twice <= 32
    assert before + after - twice == figure(done.stdout, "in the manifest") == 300
    check_manifest(tmp_path / "aion-demo.sha256")


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
def test_odd_names_are_hashed_and_stay_text_and_the_manifest_leaves_itself_out(tmp_path):
    folder = tmp_path / "[bold]\x1b[31m"
    folder.mkdir()
    names = ["new\nline", "back\\slash", " space", "ünï", os.fsdecode(b"\xff"), "aion-demo.sha256"]
    for name in names:
        (folder / name).write_text("text")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")

    done = aion("demo", ".", cwd=folder)

    assert figure(done.stdout, "in the manifest") == len(names) - 1
    assert "\x1b" not in done.stdout
    assert "[bold]" in done.stdout
    check_manifest(folder / "aion-demo.sha256")


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["missing"], "is not a folder"),
        (["."], "holds no files"),
        ([".", "--output", "no/such/place"], "choose another --output"),
    ],
)
def test_bad_arguments_get_one_line_that_names_the_cause(tmp_path, args, problem):
    done = aion("demo", *args, cwd=tmp_path)

    assert done.returncode == 1
    assert problem in done.stderr
    assert len(done.stderr.splitlines()) == 1
