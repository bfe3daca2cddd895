import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aion_actors.runtime.tripwire import Overrun, Tripwire
from tests.support import PATIENCE_SECONDS, wait_for


def test_an_overrun_that_lands_as_the_call_ends_leaves_the_lock_free():
    tripwire, decided, thread_id = Tripwire(), threading.Event(), threading.get_ident()

    class LateThreadId:
        """`trip` reads this once it has decided to raise. It holds `trip` until the call ends."""

        def __index__(self):
            decided.set()
            wait_for(lambda: tripwire.running is None)
            return thread_id

    def overrun(watchdog):
        watchdog.submit(tripwire.trip, tripwire.running, LateThreadId(), "here", "")
        decided.wait(PATIENCE_SECONDS)

    with ThreadPoolExecutor(1) as watchdog, pytest.raises(Overrun, match="here"):
        tripwire.call(overrun, watchdog)
    assert not tripwire._lock.locked()
    assert tripwire.call(abs, -1) == 1
