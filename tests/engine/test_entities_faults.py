"""Entities and their keys, while commits fail and the engine is killed."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import pytest

import aion_actors as aion
from tests.engine.helpers import for_a_victim
from tests.engine.test_entities import Account, Balance, teller
from tests.support import PATIENCE_SECONDS

CALLING_FOR_EVER = """
import itertools, sys
import aion_actors as aion
from tests.engine.test_entities import Account

with aion.Engine(sys.argv[1], [Account]) as engine:
    for number in itertools.count():
        engine.entity(Account, "ann").call(1, key=str(number))
        print(number, flush=True)
"""


def insist(action):
    while True:
        try:
            return action()
        except aion.StoreError:
            pass


@pytest.mark.parametrize("hibernate_after", [0, 60])
def test_each_message_counts_once_while_commits_fail(open_watched, threads, hibernate_after):
    engine, store = open_watched(Account, teller, hibernate_after=hibernate_after)
    account, chance, losses = engine.entity(Account, "ann"), random.Random(1), itertools.count()
    # Snapshots are few, so every other one is picked out to fail.
    store.fails = lambda commit: next(losses) % 2 == 0 if commit.trims else chance.random() < 0.05
    run = insist(lambda: engine.start(teller, *[1] * 40, id="teller"))

    def call(number):
        return insist(lambda: account.call(1, key=str(number), timeout=PATIENCE_SECONDS)).amount

    answers = [*threads.map(call, range(400)), *run.result(PATIENCE_SECONDS)]
    assert len(set(answers)) == 440
    assert max(answers) == 450
    assert store.failures


def test_a_killed_engine_forgets_no_answer_and_no_key(open_engine, location):
    command = [sys.executable, "-c", CALLING_FOR_EVER, for_a_victim(location)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as child:
        before = [child.stdout.readline() for _ in range(250)]
        child.kill()
        answered = len(before + child.stdout.readlines())
    account = open_engine(Account).entity(Account, "ann")
    assert account.query("amount") in (answered, answered + 1)
    for number in range(answered + 2):
        assert account.call(1, key=str(number)) == Balance(number + 1)
    assert account.query("amount") == answered + 2
