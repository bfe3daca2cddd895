import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aion_actors.runtime.turn_timeout import Overrun, TurnTimeout
from tests.support import PATIENCE_SECONDS, wait_for


def test_an_overrun_that_lands_as_the_call_ends_leaves_the_lock_free():
    turn_timeout, decided, thread_id = TurnTimeout(), threading.Event(), threading.get_ident()

    class LateThreadId:
        """`trip` reads this once it has decided to raise. It holds `trip` until the call ends."""

        def __index__(self):
            decided.set()
            wait_for(lambda: turn_timeout.running is None)
            return thread_id

    def overrun(watchdog):
        watchdog.submit(turn_timeout.trip, turn_timeout.running, LateThreadId(), "here", "")
        decided.wait(PATIENCE_SECONDS)

    with ThreadPoolExecutor(1) as watchdog, pytest.raises(Overrun, match="here"):
        turn_timeout.call(overrun, watchdog)
    assert not turn_timeout._lock.locked()
    assert turn_timeout.call(abs, -1) == 1
