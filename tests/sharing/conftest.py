import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.engine.helpers import WatchedStore
from tests.sharing.shop import WORKFLOWS


class Site:
    """Opens engines and clients on one store. Each has its `WatchedStore` as `.watched`."""

    def __init__(self, location, stack):
        self._location, self._stack = location, stack
        self.store = stack.enter_context(contextlib.closing(WatchedStore(open_store(location))))

    def engine(self, workflows=WORKFLOWS, **options):
        return self._open(aion.Engine, workflows, shutdown_grace=0, **options)

    def client(self, **options):
        return self._open(aion.Client, **options)

    def queued(self):
        return len(self.store.mail())

    def leftovers(self):
        """All that the processes have left for each other."""
        return self.store.keys(b"X") + self.store.mail()

    def _open(self, kind, *args, **options):
        location = self._location
        if isinstance(location, str) and not self.store.members():
            # The first node then looks too seldom to share its shards, so that a second stands by.
            location += "&aion_lease=1h"
        store = WatchedStore(open_store(location))
        opened = self._stack.enter_context(kind(store, *args, **options))
        opened.watched = store
        return opened


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def site(location, threads):
    """It closes before `threads` is joined, which frees any thread that still waits."""
    with contextlib.ExitStack() as stack:
        yield Site(location, stack)
