"""Engines of this process on one store, and what the store says of them."""

import contextlib

import pytest

import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.cluster.neighbours import shards_of
from tests.cluster.shares import is_even
from tests.support import wait_for


class Group:
    def __init__(self, url, stack):
        self.url, self.stack = url, stack
        self.store = stack.enter_context(contextlib.closing(open_store(url)))
        self.nodes = []

    def add(self, engine):
        self.nodes.append(self.stack.enter_context(engine))
        return engine

    def open(self, *workflows, **settings):
        return self.add(aion.Engine(self.url, workflows, **settings))

    def close(self, node):
        self.nodes.remove(node)
        node.close()

    def settle(self):
        """Wait for even shares, and return each shard's epoch."""

        def is_taken_up():
            return sum(len(shards_of(node)) for node in self.nodes) == self.store.shard_count

        wait_for(lambda: is_even(self.store, len(self.nodes)) and is_taken_up())
        return self.epochs()

    def epochs(self):
        return {shard: n for each in self.store.members() for shard, n in each.epochs.items()}

    def bare_member(self):
        """A handle that is a member for as long as the test renews it, and does nothing else."""
        store = self.stack.enter_context(contextlib.closing(open_store(self.url)))
        store.renew("bare")
        return store


@pytest.fixture(name="open_group")
def open_group_fixture(postgres):
    with contextlib.ExitStack() as stack:
        yield lambda server=postgres, **keys: Group(server.new_url(**{"lease": "4s"} | keys), stack)
