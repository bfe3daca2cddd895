"""Serving queries between turns."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

import attrs

from aion_actors.nif.context import RunContext
from aion_actors.nif.outcomes import Gone, Outcome, ReadOnly

IN_QUERY = "a query handler"
"""What `RunContext.read_only` is while queries are served."""


class Query(Protocol):
    @property
    def after_seq(self) -> int:
        """The last arrival that was acknowledged before the query was asked."""


Q = TypeVar("Q", bound=Query)
T = TypeVar("T")


@attrs.frozen
class HandlerRaised:
    error: BaseException


def pump(ctx: RunContext, queries: deque[Q], handle: Callable[[Q], object]) -> Outcome:
    """Serve, in order, the queries whose arrivals have been revealed.

    Gives a list of ``(query, outcome)``. Pins and wake markers are left as they are.
    """
    if ctx.read_only is not None:
        return ("error", ReadOnly(ctx.read_only))
    if ctx.gone:
        return ("error", Gone())
    served: list[tuple[Q, Outcome]] = []
    ctx.read_only = IN_QUERY
    while queries and queries[0].after_seq <= ctx.turn and not ctx.gone:
        query = queries.popleft()
        try:
            served.append((query, ("ok", handle(query))))
        except BaseException as error:
            served.append((query, ("error", HandlerRaised(error))))
    ctx.read_only = None
    return ("ok", served)


def read_only(ctx: RunContext, function: Callable[[], T]) -> T:
    """Call workflow code between turns, as a query handler is called."""
    ctx.read_only = IN_QUERY
    try:
        return function()
    finally:
        ctx.read_only = None
