"""Engines of one process that share a PostgreSQL store, and ids that lie on each of them."""

import contextlib
import itertools

import pytest

import aion_actors as aion
from aion_actors.model.ids import shard_of
from tests.support import wait_for

SHARDS = 6


def shards_of(engine):
    return engine._endpoint.node.owned


class Neighbours:
    """The first node has shard 0, and so runs the schedules and the retention."""

    def __init__(self, url, stack, workflows, options):
        self.url, self._stack = url, stack
        self._workflows, self._options = workflows, options
        self._numbers = itertools.count()
        self.nodes = []
        # A request is ordered against deadlines by the time on its sender's clock.
        self.client = stack.enter_context(aion.Client(url, clock=options.get("clock")))

    def join(self, count=1, make=None):
        """Returns the latest, once all have their share."""
        for _ in range(count):
            engine = make() if make else aion.Engine(self.url, self._workflows, **self._options)
            self.nodes.append(self._stack.enter_context(engine))
        self._settle()
        return self.nodes[-1]

    def close(self, node):
        self.nodes.remove(node)
        node.close()
        self._settle()

    def owner(self, id):
        return wait_for(lambda: [n for n in self.nodes if shard_of(id, SHARDS) in shards_of(n)])[0]

    def id_on(self, node):
        """One that has not been given before."""
        return next(id for id in self._names() if self.owner(id) is node)

    def key_on(self, node, entity):
        return next(key for key in self._names() if self.owner(node.entity(entity, key).id) is node)

    def ids_on_every_shard(self):
        return [
            next(id for id in self._names() if shard_of(id, SHARDS) == shard)
            for shard in range(SHARDS)
        ]

    def _names(self):
        return (f"n{number}" for number in self._numbers)

    def _settle(self):
        share = SHARDS // len(self.nodes)
        wait_for(lambda: all(len(shards_of(node)) == share for node in self.nodes))


@contextlib.contextmanager
def neighbours(postgres, count, workflows=(), **options):
    with contextlib.ExitStack() as stack:
        url = postgres.new_url(shards=SHARDS, lease="4s")
        group = Neighbours(url, stack, workflows, {"shutdown_grace": 0, **options})
        if count:
            group.join(count)
        yield group


@pytest.fixture(name="open_nodes")
def open_nodes_fixture(postgres):
    with contextlib.ExitStack() as stack:
        yield lambda count, *workflows, **options: stack.enter_context(
            neighbours(postgres, count, workflows, **options)
        )
