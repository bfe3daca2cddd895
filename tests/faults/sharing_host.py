"""One of a web server's workers. It keeps its engine busy until files tell it to stop."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aion_actors as aion
from tests.faults.hosts import say
from tests.sharing.shop import WORKFLOWS, Shelf
from tests.support import wait_for

folder, name = Path(sys.argv[1]), sys.argv[2]


def told(word):
    return (folder / word).exists()


def traffic():
    """Start, signal and query until told to stop. Returns how many rounds that was."""
    own, rounds = engine.start("Collector", id=f"own-{name}"), 0
    while not told("stop"):
        run = engine.start("echo", rounds, id=f"shared-{rounds}")
        own.signal("add", rounds)
        assert own.query("seen", timeout=None) == list(range(rounds + 1))
        assert run.result() == rounds
        rounds += 1
        say(rounds=rounds, is_owner=engine.is_owner)
    return rounds


with aion.Engine(folder / "test.aion", WORKFLOWS) as engine, ThreadPoolExecutor(4) as pool:
    say(is_owner=engine.is_owner)
    cart = engine.get("cart")
    calls = {
        "update": pool.submit(cart.update, "add_when_released", name),
        "call": pool.submit(lambda: engine.entity(Shelf, "top").call("slow").name),
        "result": pool.submit(lambda: len(cart.result())),
        "total": pool.submit(traffic),
    }
    for key, call in calls.items():
        say(**{key: call.result()})
    wait_for(lambda: told("leave"))
