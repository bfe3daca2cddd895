"""Export and import of histories as JSON Lines."""

from aion_actors.engine.transfer.reading import read_histories

__all__ = ["read_histories"]
