import queue
import threading

from aion_actors.runtime.queues import take
from tests.support import PATIENCE_SECONDS


def test_a_wait_ends_though_its_time_was_up_before_it_began():
    """With a plain `get`, about one of these in a thousand never does."""
    waiting, taken = queue.SimpleQueue(), []

    def read():
        for number in range(20_000):
            waiting.put(number)
            taken.append(take(waiting, None))
            try:
                take(waiting, 1e-9)
            except queue.Empty:
                continue
            return

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(PATIENCE_SECONDS)
    assert len(taken) == 20_000
