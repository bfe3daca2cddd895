"""Export and import of histories as JSON Lines."""

from aion_actors.engine.transfer.exporting import export_histories
from aion_actors.engine.transfer.importing import import_histories
from aion_actors.engine.transfer.reading import read_histories

__all__ = ["export_histories", "import_histories", "read_histories"]
