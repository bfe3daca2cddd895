"""Finding the names that a definition's string annotations may refer to."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any


def defining_namespace() -> Mapping[str, Any] | None:
    """The local names of the code that called this function's caller; None at module level."""
    frame = sys._getframe(2)
    return None if frame.f_locals is frame.f_globals else dict(frame.f_locals)
