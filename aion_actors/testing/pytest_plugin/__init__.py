"""The ``aion_engine`` fixture.

pytest imports this at every start, so it installs under the top-level name `aion_actors_pytest`:
importing anything below `aion_actors` would import the whole engine.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from aion_actors.testing import VirtualEngine


@pytest.fixture
def aion_engine() -> Iterator[Callable[..., VirtualEngine]]:
    """Makes a `VirtualEngine` from the same arguments, and closes it after the test."""
    from aion_actors.testing import VirtualEngine

    with contextlib.ExitStack() as stack:

        def make(*args: Any, **options: Any) -> VirtualEngine:
            engine = VirtualEngine(*args, **options)
            stack.callback(engine.close)
            return engine

        yield make
