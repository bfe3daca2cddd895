import json

import pytest

from tests.cli.support import error_of, output_of

PROJECT = """
from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel, Field, HttpUrl, SecretStr

import aion_actors as aion

class Hook(BaseModel):
    url: HttpUrl
    token: SecretStr
    wait: timedelta

@aion.activity(executor="process")
def call(hook: Hook) -> tuple[HttpUrl, int]:
    return hook.url, len(hook.token.get_secret_value())

@aion.workflow
async def notify(ctx, hook: Hook, pause: timedelta, tries: Annotated[int, Field(gt=0)]):
    url, length = await ctx.run(call, hook)
    return [url.host, length, hook.wait.total_seconds(), pause.total_seconds()]
"""
CONFIG = """
store = "hooks.aion"
modules = ["hooks"]

[schedules.daily]
workflow = "notify"
every = "1d"
args = [{{ url = "https://shop.example", token = "hunter2", wait = "PT1M" }}, "1h", {tries}]
"""
HOOK = '{"url": "https://shop.example", "token": "hunter2", "wait": "PT1M"}'


def project(folder, tries):
    (folder / "hooks.py").write_text(PROJECT)
    (folder / "aion.toml").write_text(CONFIG.format(tries=tries))


@pytest.mark.slow
def test_the_command_and_the_config_take_the_same_spellings(tmp_path):
    project(tmp_path, tries=1)
    for pause in ("1h", "3600"):
        printed = output_of("run", "hooks:notify", HOOK, pause, "1", cwd=tmp_path)
        assert json.loads(printed) == ["shop.example", 7, 60, 3600]
    assert "greater than 0" in error_of("start", "notify", HOOK, "1h", "0", cwd=tmp_path)


@pytest.mark.slow
def test_a_schedule_in_the_config_is_validated(tmp_path):
    project(tmp_path, tries=0)
    assert "greater than 0" in error_of("check", cwd=tmp_path)
