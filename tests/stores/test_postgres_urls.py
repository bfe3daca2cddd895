"""The URL that a user of SQLAlchemy has at hand, by every way in."""

import pytest

import aion_actors as aion
from tests.cli.project.support import write_module
from tests.cli.support import json_of, output_of


@pytest.fixture(scope="module")
def role(postgres):
    postgres.sql(
        """CREATE ROLE "me@corp.example" LOGIN PASSWORD 'a@b';"""
        'GRANT CREATE ON DATABASE postgres TO "me@corp.example"'
    )


@pytest.fixture
def url(postgres, postgres_url, role):
    place, ours = f"127.0.0.1:{postgres.port}/postgres", postgres_url.partition("?")[2]
    return f"postgresql+psycopg://{place}?user=me@corp.example&{ours}&password=a@b&aion_shards=2"


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_python_takes_it_whatever_its_driver(postgres, url, store_path, driver):
    url = url.replace("psycopg", driver)
    with aion.Client(store_path) as client:
        client.start("echo", 1, id="moved")
    aion.migrate_store(store_path, url)
    with aion.Client(url) as client:
        assert [run.id for run in client.list()] == ["moved"]
        assert postgres.sql("SELECT FROM pg_stat_activity WHERE usename = 'me@corp.example'")


def test_the_config_file_the_environment_and_the_command_line_take_it(url, tmp_path):
    write_module(tmp_path)
    config = tmp_path / "aion.toml"
    config.write_text(f'store = "{url}"\nmodules = ["flows"]\n')
    assert output_of("run", "flows:echo", "1", "--id", "one", cwd=tmp_path) == "1\n"
    config.unlink()
    for words, env in [((), {"AION_STORE": url}), (("--store", url), {})]:
        assert [run["id"] for run in json_of("list", *words, cwd=tmp_path, env=env)] == ["one"]
