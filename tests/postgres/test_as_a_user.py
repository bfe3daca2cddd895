"""The command with an ordinary role, and each way of giving it a URL."""

from urllib.parse import quote

import pytest

from tests.cli.project.support import write_module
from tests.cli.support import json_of, output_of
from tests.postgres.server import Server

PASSWORD = "p@ss/w?r&d=%41 #:'\"\\${HOME}é+"


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        server.settings["unix_socket_directories"] = server.data
        server.restart()
        server.sql(f"CREATE ROLE ann LOGIN PASSWORD $word${PASSWORD}$word$")
        server.sql("CREATE SCHEMA aion AUTHORIZATION ann; CREATE SCHEMA other AUTHORIZATION ann")
        yield server


def test_a_url_in_the_environment_overrides_one_in_the_file(server, tmp_path):
    login = f"postgresql://ann:{quote(PASSWORD, safe='')}@"
    by_port = f"{login}127.0.0.1:{server.port}/postgres?aion_shards=2"
    by_socket = f"{login}/postgres?host={server.data}&port={server.port}&aion_schema=other"
    write_module(tmp_path)
    (tmp_path / "aion.toml").write_text(f'store = "{by_port}"\nmodules = ["flows"]\n')
    overridden = {"cwd": tmp_path, "env": {"AION_STORE": by_socket}}

    assert output_of("run", "flows:echo", "1", "--id", "file", cwd=tmp_path) == "1\n"
    assert output_of("run", "flows:echo", "2", "--id", "variable", **overridden) == "2\n"
    assert [run["id"] for run in json_of("list", **overridden)] == ["variable"]
    assert server.sql("SELECT id FROM aion.heads WHERE id IN ('file', 'variable')") == [(b"file",)]
