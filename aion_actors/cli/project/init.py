"""``aion init``."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from aion_actors.cli.options import Options, not_a_url
from aion_actors.cli.output import Styled, note, print_json, print_line
from aion_actors.cli.project.templates import FILES, NEXT_STEPS
from aion_actors.model.errors import InvalidValue

_OPTIONAL = ".gitignore"


def init(
    options: Options,
    given: Annotated[
        str, typer.Argument(metavar="[FOLDER]", help="It is made if it is missing.")
    ] = ".",
) -> None:
    """Create a small working project, with tests. No file is overwritten.

    It writes aion.toml, orders.py, test_orders.py and .gitignore. If one of the first three exists
    it writes nothing, and an existing .gitignore is kept.

    JSON: folder, created, kept.
    """
    if options.config is not None or options.store is not None:
        raise typer.BadParameter("init takes a FOLDER, and neither --config nor --store")
    folder = Path(not_a_url(given, "FOLDER"))
    if os.path.lexists(folder) and not folder.is_dir():
        raise InvalidValue(f"{folder} is not a folder")
    kept = [name for name in FILES if os.path.lexists(folder / name)]
    if taken := [name for name in kept if name != _OPTIONAL]:
        raise InvalidValue(
            f"{folder.absolute()} already has {', '.join(taken)}, so nothing was written; "
            "give another folder"
        )
    created = [name for name in FILES if name not in kept]
    _write(folder, created)
    if options.json:
        print_json({"folder": str(folder.resolve()), "created": created, "kept": kept})
        return
    if kept:
        note(f"{_OPTIONAL} is left as it was; add *.aion/ to it, to keep the store out of git")
    print_line(f"Created {', '.join(created)} in {folder.resolve()}. Next:")
    print_line()
    if folder.resolve() != Path.cwd():
        print_line("  ", Styled(f"cd {shlex.quote(str(folder))}", "bold"))
    width = max(len(line) for line, _ in NEXT_STEPS)
    for line, purpose in NEXT_STEPS:
        print_line("  ", Styled(line.ljust(width), "bold"), Styled(f"  # {purpose}", "dim"))


def _write(folder: Path, names: list[str]) -> None:
    """All or none, since half a project would make the next try refuse."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    try:
        for name in names:
            with (folder / name).open("x", encoding="utf-8") as file:
                written.append(folder / name)
                file.write(FILES[name])
    except BaseException:
        for path in written:
            path.unlink()
        raise
