"""What commands print: JSON, tables, notes and progress bars.

All text passes through `printable`, and none is read as markup. Only a terminal gets styles, and
only then is rich imported.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import IO, TYPE_CHECKING, NamedTuple

from aion_actors.model.text import printable
from aion_actors.operations.json_values import dumps

if TYPE_CHECKING:
    from rich.console import Console

# A table is printed as its rows come, so it takes its widths from the first of them.
_ROWS_MEASURED = 200
_WIDEST_PADDING = 60
_UNIT_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
# Prose has line breaks, tabs, spaces of other widths, and the joiners of emoji and of some scripts.
_BETWEEN_SPACING = re.compile("[^\n\t\xa0\u2000-\u200a\u200c\u200d\u202f\u3000]+")


class Styled(NamedTuple):
    """Text, and the rich style that it has on a terminal."""

    text: str
    style: str


Cell = str | Styled


def on_terminal() -> bool:
    return sys.stdout.isatty()


def print_json(form: object) -> None:
    """One document. `form` may hold the dataclasses of `operations.forms`."""
    _write_json(dumps(form, indent=2 if on_terminal() else None) + "\n")


def print_json_line(*forms: object) -> None:
    """A line for each."""
    _write_json("".join(dumps(form) + "\n" for form in forms))
    sys.stdout.flush()


def print_json_array(forms: Iterable[object]) -> None:
    """One document, written as its items come. An error leaves it unclosed, and so unreadable."""
    before = "[\n"
    for form in forms:
        _write_json(before + dumps(form))
        before = ",\n"
    _write_json("[]\n" if before == "[\n" else "\n]\n")


def print_line(*cells: Cell) -> None:
    """The cells side by side, with nothing between them."""
    if not on_terminal():
        print("".join(map(_text, cells)))
        return
    from rich.text import Text

    parts = [(_text(each), each.style if isinstance(each, Styled) else "") for each in cells]
    _console(sys.stdout).print(Text.assemble(*parts))


def print_running_text(text: str) -> None:
    """With its own line breaks and spacing, and no line break after it."""
    sys.stdout.write(_BETWEEN_SPACING.sub(lambda found: printable(found[0]), text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], empty: str = "") -> None:
    """Columns under headings on a terminal; in a pipe, tabs and no headings. Nothing is cut."""
    if not on_terminal():
        for row in rows:
            print("\t".join(map(_text, row)))
        return
    from rich.cells import cell_len

    rest = iter(rows)
    first = list(itertools.islice(rest, _ROWS_MEASURED))
    if not first:
        if empty:
            note(empty)
        return
    first.insert(0, [Styled(each.upper(), "bold") for each in headings])
    widths = [
        min(max(cell_len(_text(each)) for each in column), _WIDEST_PADDING)
        for column in zip(*first, strict=True)
    ]
    for row in itertools.chain(first, rest):
        cells: list[Cell] = []
        for cell, width in zip(row, widths, strict=True):
            cells += [cell, " " * (max(width - cell_len(_text(cell)), 0) + 2)]
        while cells and not _text(cells[-1]).strip():
            cells.pop()
        print_line(*cells)


def note(text: str) -> None:
    """One line on stderr."""
    print(f"aion: {printable(text)}", file=sys.stderr, flush=True)


def moment(time: datetime | None) -> str:
    """To the second, in UTC."""
    return "" if time is None else f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def span(seconds: float, *, exact: bool = False) -> str:
    """Such as ``1h30m``. Unless `exact`, it stops at two units and at whole seconds."""
    left = round(seconds * 1000) if exact else int(seconds) * 1000
    parts: list[str] = []
    for unit, size in _UNIT_MILLISECONDS.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts if exact else parts[:2]) or "0s"


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """A bar on stderr, if that is a terminal. Call what it gives with how much of what is done."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress as bars

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=_console(sys.stderr),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@functools.cache
def _console(file: IO[str]) -> Console:
    from rich.console import Console

    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _text(cell: Cell) -> str:
    return printable(cell.text if isinstance(cell, Styled) else cell)


def _write_json(text: str) -> None:
    """JSON is UTF-8 whatever the locale."""
    sys.stdout.buffer.write(text.encode())
