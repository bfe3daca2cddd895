"""The options that every command takes, and the store and the code that they lead to.

Each method imports what it needs, since most commands use only one or two of them.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import attrs
import typer

from aion_actors.model.errors import ConfigError, InvalidValue, StoreError
from aion_actors.stores.contract import Store
from aion_actors.stores.opening import is_url, open_shared_store, open_store, shown
from aion_actors.transfer.unfinished import refuse_unfinished

if TYPE_CHECKING:
    from aion_actors.config.config import Config
    from aion_actors.engine.client import Client
    from aion_actors.operations.verbs import Operations

CONFIG_FILE = "aion.toml"

_PANEL = "Shared options"
ConfigOption = Annotated[
    str | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help=f"The config file, if it is not ./{CONFIG_FILE}.",
        rich_help_panel=_PANEL,
    ),
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="STORE",
        help="A folder or a postgresql:// URL, in place of AION_STORE and the config's.",
        rich_help_panel=_PANEL,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.", rich_help_panel=_PANEL)]


@attrs.frozen
class Options:
    """``--config``, ``--store`` and ``--json``, wherever on the line they were given."""

    config: str | None = None
    store: str | None = None
    json: bool = False

    def then(self, config: str | None, store: str | None, json: bool) -> Options:
        """With those that come later on the line, which win."""
        return Options(
            self.config if config is None else config,
            self.store if store is None else store,
            self.json or json,
        )

    def config_file(self) -> str | None:
        """The one that was given, else the current folder's if there is one."""
        if self.config is not None:
            return not_a_url(self.config, "--config")
        return CONFIG_FILE if os.path.lexists(CONFIG_FILE) else None

    def given_store(self) -> str | None:
        """The store that is named outside any config file."""
        return (os.environ.get("AION_STORE") or None) if self.store is None else self.store

    def store_location(self) -> str | Path:
        """None of the user's code is imported, so a broken module cannot lock an operator out."""
        if (given := self.given_store()) is not None:
            return given
        from aion_actors.config.location import configured_store

        return configured_store(self._needed_config("--config FILE or --store FOLDER"))

    def shown_store(self) -> str:
        return shown(self.store_location())

    def store_is_vacant(self) -> bool:
        """Whether opening the store would create it."""
        location = self.store_location()
        if is_url(location):
            try:
                open_store(location, create=False).close()
            except StoreError:
                # Any cause but its absence is met again by the attempt to create it.
                return True
            return False
        folder = absolute(location)
        return not any(folder.iterdir()) if folder.is_dir() else not os.path.lexists(folder)

    def load_config(self) -> Config:
        """Imports the modules that the config names. Its store is the one that is to be used."""
        from aion_actors.config.loading import load_config

        with prints_aside():
            return load_config(self._needed_config("--config FILE"), self.store)

    @contextlib.contextmanager
    def opened_store(self) -> Iterator[Store]:
        """For a command that only reads, and so needs none of a client's threads."""
        with contextlib.closing(open_shared_store(self.store_location(), create=False)) as store:
            refuse_unfinished(store)
            yield store

    def client(self, *, create: bool = False) -> Client:
        from aion_actors.engine.client import Client

        return Client(self.store_location(), create=create)

    @contextlib.contextmanager
    def operations(self, *, create: bool = False) -> Iterator[Operations]:
        from aion_actors.operations.verbs import Operations

        with self.client(create=create) as client:
            yield Operations(client.aio)

    def _needed_config(self, remedy: str) -> str:
        file = self.config_file()
        if file is None:
            raise ConfigError(
                f"there is no {CONFIG_FILE} in {Path.cwd()}; give {remedy}, or run `aion init`"
            )
        return file


def not_a_url(path: str, what: str) -> str:
    """As a path, a store's URL would put its password in a message or in a folder's name."""
    if is_url(path):
        raise InvalidValue(f"{what} must be a path, not a URL; a store is chosen with --store")
    return path


def absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111  # Path raises for ~nobody.


def prints_aside() -> contextlib.AbstractContextManager[object]:
    """Send what the user's code prints to stderr, where it cannot spoil the command's output."""
    return contextlib.redirect_stdout(sys.stderr)
