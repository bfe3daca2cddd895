"""Random trees under `ctx.supervise`, against the same model as the supervisor processes."""

import itertools
import random

import pytest

import aion_actors as aion
from aion_actors.workflow import snapshots
from tests.supervision.model import Model, Node
from tests.supervision.workflow_stages import DurableStage

STEPS = 30


def grow(rng, ids, parent=None, depth=0):
    pick = rng.choice
    kind = "supervisor" if parent is None or (depth < 3 and rng.random() < 0.3) else "function"
    node = Node(next(ids), kind, pick(["permanent", "permanent", "transient", "temporary"]))
    node.parent = parent
    if parent and parent.auto_shutdown != "never" and node.restart != "permanent":
        node.significant = pick([False, True])
    if kind == "supervisor":
        node.strategy = pick(["one_for_one", "one_for_all", "rest_for_one"])
        node.max_restarts, node.within = pick([0, 1, 2, 4]), pick([1, 5])
        node.auto_shutdown = pick(["never", "never", "any_significant", "all_significant"])
        node.initial = [grow(rng, ids, node, depth + 1) for _ in range(pick([1, 2, 3, 4]))]
    return node


def spec_of(stage, node):
    def child(each):
        options = {"restart": each.restart, "significant": each.significant}
        if each.kind == "supervisor":
            return aion.Child(each.id, spec_of(stage, each), **options)
        return stage.child(each.id, **options)

    options = (node.strategy, node.max_restarts, node.within)
    return aion.Supervisor(map(child, node.initial), *options, auto_shutdown=node.auto_shutdown)


def shape_of(node):
    return [(each.id, each.up, shape_of(each) if each.up else []) for each in node.children]


def shape_in(children):
    return [
        (each["id"], each["status"] == "running", shape_in(each["children"])) for each in children
    ]


@pytest.mark.parametrize("seed", range(12))
def test_a_durable_tree_does_what_the_model_does_through_restarts_and_snapshots(
    seed, caplog, monkeypatch
):
    caplog.set_level("CRITICAL", "aion_actors")
    rng, model, tree = random.Random(seed), Model(), None
    monkeypatch.setattr(snapshots, "AFTER_EVENTS", rng.choice([-1000, 0, 200]))
    root = grow(rng, (f"n{number}" for number in itertools.count()))
    with DurableStage(hibernate_after=rng.choice([0.5, 1000])) as stage:
        for _ in range(STEPS):
            workers = [each for each in root.running() if each.kind != "supervisor"]
            roll = rng.random()
            if not workers:
                assert tree is None or tree.run.status() == "completed"
                model.start(root)
                tree = stage.start(spec_of(stage, root))
            elif roll < 0.15:
                stage.engine.advance(2)
                model.now += 2
            elif roll < 0.25:
                stage.engine.restart()
            else:
                node, reason = rng.choice(workers), rng.choice(["boom", "boom", "normal"])
                stage.engine.get(stage.workflow_ids[node.id]).signal("end", reason)
                model.end(node, reason)
            assert stage.events().split() == model.log
            model.log = []
            if root.up:
                assert shape_in(tree.state()["children"]) == shape_of(root)
