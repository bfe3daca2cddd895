"""``[schedules.NAME]`` in aion.toml."""

from unittest import mock

import pytest

import aion_actors as aion
from tests.engine.helpers import waiter
from tests.engine.test_config import project_fixture  # noqa: F401
from tests.engine.test_config_errors import refusal
from tests.engine.test_schedules import HOUR, START
from tests.support import wait_for

CODE = """
@aion.workflow
async def greet(ctx, name: str):
    return f"hello {name}"

class Account(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, message): ...
"""
JOB = "[schedules.job]\nworkflow = 'greet'\nargs = ['ada']\n"
WAIT = "[schedules.job]\nworkflow = 'Wait'\n"


def kinds(engine):
    return [type(event).__name__ for event in engine.schedules.history("job")]


def test_a_schedule_follows_the_file_across_restarts(project, clock):
    cron = "cron = '30 2 * * *'\ntimezone = 'Europe/Berlin'\nCatch-Up = 'ALL'"
    (job,) = project.open(JOB + cron, CODE, clock=clock).schedules.list()
    assert (job.next_at, job.catch_up) == (START + 1.5 * HOUR, "all")
    project.close()
    clock.advance("2h")
    engine = project.start(clock)
    wait_for(engine.count)
    assert engine.get("job@2030-01-01T01:30:00Z").result() == "hello ada"

    engine = project.open(JOB.replace("ada", "bob") + "every = '1h'", CODE, clock=clock)
    (job,) = engine.schedules.list()
    assert (job.cron, job.timezone, job.catch_up) == (None, None, "one")
    assert (job.args, job.next_at) == (("bob",), START + 3 * HOUR)
    assert kinds(engine) == ["ScheduleCreated", "ScheduleTriggered", "ScheduleUpdated"]

    project.close()
    clock.advance("2h")
    engine = project.open("", CODE, clock=clock)
    with pytest.raises(aion.ScheduleNotFound):
        engine.schedules.trigger("job")
    assert engine.count() == 1


def test_the_file_undoes_changes_from_code_but_not_a_pause(project, clock):
    schedules = project.open(WAIT + "every = '1h'", clock=clock).schedules
    schedules.update("job", every="2h")
    schedules.pause("job")
    (job,) = project.start(clock).schedules.list()
    assert (job.every, job.paused, job.next_at) == (HOUR, True, None)


def test_a_schedule_from_code_is_left_alone_until_the_file_names_it(project, clock):
    created = project.open(clock=clock).schedules.create("job", "Wait", every="1h")
    assert project.start(clock).schedules.list() == [created]
    assert project.open(WAIT + "every = '1h'", clock=clock).schedules.list() == [created]
    assert project.open(clock=clock).schedules.list() == []


def test_a_takeover_that_failed_deletes_no_schedule_that_code_has_made_since(project, clock):
    owner, refused = project.open(WAIT + "every = '1h'", clock=clock), []

    def refuse(commit):
        refused.append(commit)
        raise aion.StoreError("the disk is full")

    project.write()
    with aion.Engine.from_config(project.folder / "aion.toml", clock=clock) as standby:
        with mock.patch.object(standby._node._store, "commit", refuse):
            owner.close()
            wait_for(lambda: refused)
            with aion.Engine(project.folder / "data", [waiter], clock=clock) as other:
                wait_for(lambda: other.is_owner)
                other.schedules.delete("job")
                created = other.schedules.create("job", waiter, every="2h")
        wait_for(lambda: standby.is_owner)
        assert standby.schedules.list() == [created]


def test_an_engine_without_a_file_keeps_the_schedules_of_one(project, clock):
    listed = project.open(WAIT + "every = '1h'", clock=clock).schedules.list()
    project.close()
    with aion.Engine(project.folder / "data", clock=clock) as engine:
        assert engine.schedules.list() == listed


@pytest.mark.parametrize(
    ("config", "key", "advice"),
    [
        ("schedules = 1", "schedules", "must be a table"),
        ("[schedules]\njob = 1", "schedules.job", "must be a table"),
        ("[schedules.job]\nevery = 1", "schedules.job.workflow", "is missing"),
        ("[schedules.job]\nworkflow = 'gret'", "schedules.job.workflow", "did you mean 'greet'"),
        ("[schedules.job]\nworkflow = 'Account'", "schedules.job.workflow", "ntity"),
        ("[schedules.job]\nworkflow = 'greet'\nevery = 1", "schedules.job.args", "name"),
        ("[schedules.job]\nworkflow = 'greet'\nargs = [1]", "schedules.job.args", "str"),
        ("[schedules.'']\nworkflow = 'Wait'\nevery = 1", 'schedules.""', "name"),
        (WAIT + "args = 'a'", "schedules.job.args", "must be a list"),
        (WAIT, "schedules.job", "either cron or every"),
        (WAIT + "every = 1\ncron = '@daily'", "schedules.job", "not both"),
        (WAIT + "every = 1\ntimezone = 'UTC'", "schedules.job", "timezone goes with cron"),
        (WAIT + "corn = '@daily'", "schedules.job.corn", "did you mean 'cron'"),
        (WAIT + "cron = '0 25 * * *'", "schedules.job.cron", "hour"),
        (WAIT + "every = 'often'", "schedules.job.every", "1h30m"),
        (WAIT + "timezone = 'Europe/Berln'", "schedules.job.timezone", "Europe/Berlin"),
        (WAIT + "overlap = 'alow'", "schedules.job.overlap", "allow"),
        (WAIT + "catch_up = true", "schedules.job.catch_up", "all"),
    ],
)
def test_an_error_names_the_key(project, config, key, advice):
    project.write(config, CODE)
    _, named, problem = refusal(project).partition(f": {key}: ")
    assert named
    assert advice in problem
