"""``aion backup``, ``export``, ``import`` and ``verify``."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Annotated, Any, cast

import attrs
import typer

from aion_actors.cli.options import Options, absolute, not_a_url
from aion_actors.cli.output import print_json, print_line, progress
from aion_actors.cli.project.stopping import stoppable
from aion_actors.model.errors import InvalidValue, StoreDamaged, StoreError
from aion_actors.stores.opening import shown, verify_store


def backup(
    options: Options,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
) -> None:
    """Copy the store as it is now. An engine may be running.

    For PostgreSQL, use pg_dump. JSON: folder.
    """
    if folder == "-":
        raise InvalidValue("a backup is a folder; for a stream, use `aion export -`")
    not_a_url(folder, "FOLDER")
    with stoppable(), options.client() as client, progress("Backing up"):
        client.backup(folder)
    _report(options, f"Backed up to {folder}.", folder=folder)


def export(
    options: Options,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write, or - for stdout.")],
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="By default, the whole store.")
    ] = None,
) -> None:
    """Write histories as JSON Lines. An engine may be running.

    A file that exists is replaced. JSON: file, exported.
    """
    not_a_url(file, "FILE")
    with stoppable(), options.client() as client, progress("Exporting") as advance:
        total = len(set(ids)) if ids else client.count()

        def write(target: str | IO[str]) -> int:
            return client.export_histories(target, ids or None, lambda done: advance(done, total))

        if file == "-":
            _to_stdout(write)
            return
        if absolute(file).resolve().parent == absolute(options.store_location()).resolve():
            raise InvalidValue(f"{file} is in the store's own folder; export to another")
        count = write(file)
    _report(options, f"Exported {_ids(count)} to {file}.", file=file, exported=count)


def import_(
    options: Options,
    file: Annotated[str, typer.Argument(metavar="FILE", help="An export, or - for stdin.")],
) -> None:
    """Add what the store lacks of an export. Its open runs go on.

    A missing store is created, once the whole file has been checked. JSON: imported.
    """
    name = "standard input" if file == "-" else not_a_url(file, "FILE")
    with stoppable(), contextlib.ExitStack() as stack:
        opened = stack.enter_context(_open_export(file))
        if options.store_is_vacant():
            # A file that is refused must not leave a new store behind.
            opened = stack.enter_context(_checked(opened, name))
        with options.client(create=True) as client, progress("Importing") as advance:
            count = client.import_histories(cast("IO[str]", _Metered(opened, name, advance)))
    _report(options, f"Imported {_ids(count)}.", imported=count)


def verify(
    options: Options,
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="A backup, or any other store.")
    ] = None,
    salvage: Annotated[
        str | None,
        typer.Option(metavar="NEW", help="Copy the runs that are intact into this new folder."),
    ] = None,
) -> None:
    """Read all of the store, and report any damage. An engine may be running.

    It is for folders, and exits with 1 at any damage. A salvage needs every engine and client
    stopped, and exits with 1 if anything may be lost.

    JSON: store, ok. For a salvage: folder, copied, left_out, warnings.
    """
    location = options.store_location() if folder is None else folder
    if salvage is not None:
        _salvage(options, location, not_a_url(salvage, "NEW"))
        return
    with stoppable(), progress("Verifying"):
        verify_store(location)
    name = shown(location)
    _report(options, f"{name} is sound.", store=name, ok=True)


def _salvage(options: Options, location: str | os.PathLike[str], target: str) -> None:
    from aion_actors.transfer.salvaging import salvage_store

    with stoppable(), progress("Salvaging") as advance:
        found = salvage_store(location, target, lambda done: advance(done, None))
    if options.json:
        print_json({"folder": target, **attrs.asdict(found)})
    else:
        for workflow_id, reason in found.left_out.items():
            print_line(f"Left out {workflow_id!r}: {reason}")
        for warning in found.warnings:
            print_line(f"Warning: {warning}")
        print_line(
            f"Copied {_ids(found.copied)} to {target}, and left out {len(found.left_out):,}."
        )
    if found.left_out or found.warnings:
        raise StoreDamaged(f"not all of the store could be copied whole to {target}")


class _Metered:
    """As much of a text file as an import needs. Reading is most of an import's work."""

    def __init__(
        self,
        file: IO[str],
        name: str,
        advance: Callable[[int, int | None], None],
        copy: IO[str] | None = None,
    ) -> None:
        self.name = name
        self._file = file
        self._advance = advance
        self._copy = copy
        self._done = 0
        self._size = os.fstat(file.fileno()).st_size or None

    def readline(self, limit: int) -> str:
        line = self._file.readline(limit)
        if self._copy is not None:
            self._copy.write(line)
        self._done += len(line)
        self._advance(self._done, self._size)
        return line


@contextlib.contextmanager
def _checked(file: IO[str], name: str) -> Iterator[IO[str]]:
    """The export, to be read again. What comes through a pipe is copied as it is checked."""
    from aion_actors.transfer.importing import check_export

    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as spool:
        again, start = (file, file.tell()) if file.seekable() else (spool, 0)
        with progress("Checking") as advance:
            source = _Metered(file, name, advance, None if again is file else spool)
            check_export(cast("IO[str]", source))
        again.seek(start)
        yield again


def _open_export(file: str) -> IO[str]:
    source = 0 if file == "-" else absolute(file)
    try:
        return open(source, encoding="utf-8", errors="surrogateescape", closefd=file != "-")
    except IsADirectoryError:
        raise InvalidValue(
            f"{file} is a folder, not an export; to restore a backup, use it as the store"
        ) from None
    except OSError as error:
        raise InvalidValue(f"{file} cannot be read: {error.strerror}") from None


def _to_stdout(write: Callable[[IO[str]], int]) -> None:
    try:
        with open(1, "w", encoding="utf-8", newline="\n", closefd=False) as stdout:
            write(stdout)
    except StoreError as error:
        if isinstance(error.__cause__, BrokenPipeError):
            raise error.__cause__ from None
        raise


def _ids(count: int) -> str:
    return f"{count:,} workflow id{'' if count == 1 else 's'}"


def _report(options: Options, text: str, **form: Any) -> None:
    if options.json:
        print_json(form)
    else:
        print_line(text)
