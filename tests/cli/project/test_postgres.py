"""The command on a store in PostgreSQL."""

import contextlib
import json
import signal

import httpx
import pytest

from aion_actors import Client
from aion_actors.cli.runs.nodes import ranges
from aion_actors.model.ids import shard_of
from tests.cli.project.support import serving, write_project
from tests.cli.support import aion, error_of, json_of, on_terminal, output_of, started, unstyled
from tests.support import PATIENCE_SECONDS, wait_for


@pytest.fixture
def project(tmp_path):
    write_project(tmp_path)
    return tmp_path


def test_migrate_moves_the_projects_store_and_says_what_to_do_next(project, postgres, postgres_url):
    with Client(project / "s.aion") as client:
        client.start("greet", "hello", id="a").signal("name", "Ada")
    screen = unstyled(on_terminal("migrate", postgres_url, cwd=project))
    assert "Migrating" in screen
    assert f"Keep {project / 's.aion'} as a backup" in screen
    again = json_of("migrate", "s.aion", postgres_url, cwd=project)
    assert (again["verified"], again["open_runs"], again["queued_requests"]) == (True, 1, 1)
    assert postgres.password not in screen + json.dumps(again)
    words = ("run", "flows:greet", "hello", "--id", "a", "--store", postgres_url)
    assert output_of(*words, cwd=project) == "hello, Ada\n"


@pytest.mark.parametrize(
    "words",
    [
        "list --store URL",
        "check --store URL",
        "serve --http 0 --no-engine --store URL",
        "start missing --config aion.toml --store URL",
        "verify URL",
        "backup URL",
        "init URL",
        "list --config URL",
        "list URL",
        "migrate URL s.aion",
        "run URL",
        "demo URL",
        "serve --http 0 --token-file URL",
    ],
)
def test_a_refusal_creates_no_schema_and_shows_no_password(project, postgres, postgres_url, words):
    words = [postgres_url if word == "URL" else word for word in words.split()]
    done = aion(*words, cwd=project, env={"AION_DEBUG": "1"})
    assert done.returncode in (1, 2)
    assert "Traceback" in done.stderr
    assert postgres.password not in done.stdout + done.stderr
    schema = postgres_url.rpartition("=")[2]
    assert not postgres.sql("select from pg_namespace where nspname = %s", [schema])
    assert {each.name for each in project.iterdir()} <= {"aion.toml", "flows.py", "__pycache__"}


@pytest.mark.parametrize(
    "words",
    [
        ("serve", "--log-level", "postgresql://127.0.0.1/shop?user=ann&password=hunter2"),
        ("list", "host=127.0.0.1 password=hunter2"),
        ("list", "--store", "ann:hunter2@127.0.0.1/shop"),
        ("list", "--store", "ann:a/hunter2@127.0.0.1"),
        ("list", "ann:hunter2@127.0.0.1/shop"),
        ("list", "ann:hunter2@127.0.0.1"),
        ("list", "--config", "ann:hunter2@127.0.0.1"),
        ("list", "store=ann:hunter2@127.0.0.1/shop"),
        ("start", "greet", "--store", '"ann:hunter2@127.0.0.1/shop"'),
    ],
)
def test_a_password_in_the_wrong_place_is_not_repeated(project, words):
    done = aion(*words, cwd=project, env={"AION_DEBUG": "1"})
    assert done.returncode in (1, 2)
    assert "hunter2" not in done.stdout + done.stderr


def test_migrate_asks_for_the_folder_if_the_project_has_the_url_already(project, postgres_url):
    error = error_of("migrate", postgres_url, cwd=project, env={"AION_STORE": postgres_url})
    assert "aion migrate FOLDER URL" in error


def test_an_interrupted_migration_says_that_it_is_unfinished(project, postgres, postgres_url):
    with Client(project / "s.aion") as client:
        client.start("greet", "hello")
    Client(postgres_url).close()
    with postgres.connect() as holder, holder.transaction():
        holder.execute(f"lock {postgres_url.rpartition('=')[2]}.chunks")
        with started("migrate", postgres_url, cwd=project) as process:
            wait_for(lambda: postgres.sql("select from pg_locks where not granted"))
            process.send_signal(signal.SIGINT)
            assert "migrate again" in process.stderr.readline()
            assert process.wait(PATIENCE_SECONDS) == 130


def test_a_wrong_password_is_not_shown(project, postgres, postgres_url):
    url = postgres_url.replace(postgres.password, "not-the-password")
    done = aion("serve", cwd=project, env={"AION_DEBUG": "1", "AION_STORE": url})
    assert done.returncode == 1
    assert "authentication failed" in done.stderr
    assert "not-the-password" not in done.stdout + done.stderr


def test_the_commands_work_across_two_nodes(project, postgres, postgres_url):
    here = {"cwd": project, "env": {"AION_STORE": f"{postgres_url}&aion_shards=4&aion_lease=4s"}}
    assert output_of("start", "greet", "hello", "--id", "early", **here) == "early\n"
    assert output_of("nodes", **here).startswith("(no owner)\t0-3\t4")
    with contextlib.ExitStack() as stack:
        words = ("--http", "0", "--log-level", "debug")
        servers, ready = zip(
            *(stack.enter_context(serving(*words, **here)) for _ in range(2)), strict=True
        )
        assert [each["role"] for each in ready] == ["node", "node"]
        http = stack.enter_context(httpx.Client(base_url=ready[1]["url"], trust_env=False))

        def once_shared():
            nodes = http.get("/api/nodes").json()["nodes"]
            return [len(each["shards"]) for each in nodes] == [2, 2] and nodes

        nodes = wait_for(once_shared)
        lines = [line.split("\t") for line in output_of("nodes", **here).splitlines()]
        assert [line[:2] for line in lines] == [
            [one["label"], ranges(one["shards"])] for one in nodes
        ]
        assert sorted(line[-1] for line in lines) == ["", "schedules, retention, trees"]

        watcher = stack.enter_context(started("watch", "early", "--json", **here))
        for server, node in zip(servers, nodes, strict=True):
            id = next(each for each in "abcdefghij" if shard_of(each, 4) in node["shards"])
            output_of("start", "greet", "hi", "--id", id, **here)
            assert output_of("nodes", "--id", id, **here).endswith(f":{server.pid}\n")
            assert json_of("tree", "--node", node["label"], **here)["os_pid"] == server.pid
            output_of("signal", id, "name", "Ada", **here)
            assert http.get(f"/api/runs/{id}/result").text.count("hi, Ada") == 1
        assert json_of("describe", "early", **here)["waiting_for"][0]["name"] == "name"
        ran = aion("run", "flows:echo", "1", **here)
        assert (ran.stdout, "another engine is serving" in ran.stderr) == ("1\n", True)
        assert output_of("check", **here) == "Checked 1 open run: no problems.\n"
        output_of("cancel", "early", **here)
        assert json.loads(watcher.stdout.readlines()[-1])["event"] == "WorkflowCancelled"
        assert len(json_of("list", "--status", "completed", **here)) == 3
        assert json_of("export", "runs.jsonl", **here)["exported"] == 4
        assert "pg_dump" in error_of("backup", "copy", **here)
        assert "no live node is named 'elsewhere:1'" in error_of(
            "tree", "--node", "elsewhere:1", **here
        )

        seen = [http.get(path).text for path in ("/", "/health", "/metrics", "/api/nodes")]
        for server in servers:
            server.terminate()
            seen += server.communicate()
            assert server.returncode == 0
        assert postgres.password not in json.dumps([seen, ready])


def test_a_folders_owner_is_its_one_node(project):
    with serving(cwd=project) as (server, _):
        label, *rest = output_of("nodes", cwd=project).split("\t")
        assert label.endswith(f":{server.pid}")
        assert rest == ["0", "1", "", "", "schedules, retention, trees\n"]
        assert json_of("tree", "--node", label, cwd=project)["os_pid"] == server.pid


def test_shards_are_shown_as_ranges():
    assert ranges([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
