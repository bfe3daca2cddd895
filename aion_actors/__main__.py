"""``python -m aion_actors`` is the aion command."""

from aion_actors.cli.main import main

main()
