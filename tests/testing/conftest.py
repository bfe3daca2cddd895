import threading

import pytest


@pytest.fixture
def release():
    """What a hung activity waits for. It is set after the test, so that the thread ends."""
    event = threading.Event()
    yield event
    event.set()
