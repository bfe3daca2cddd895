"""Remembering what has been made for an annotation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def by_annotation(make: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of one annotation. The metadata of an `Annotated` need not be hashable."""
    cached = functools.lru_cache(maxsize=1024)(make)

    @functools.wraps(make)
    def get(annotation: Any) -> T:
        try:
            return cached(annotation)
        except TypeError:
            return make(annotation)

    return get
