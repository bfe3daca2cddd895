"""``aion keygen`` and ``rekey``. Keys come from the environment: others can read a command line."""

from __future__ import annotations

from typing import Annotated

import typer

from aion_actors.cli.options import Options
from aion_actors.cli.output import print_json, print_line, progress
from aion_actors.cli.project.stopping import stoppable
from aion_actors.stores.keyring import VARIABLE, Keyring, generate_key
from aion_actors.stores.opening import rekey_store, shown


def keygen(options: Options) -> None:
    """Print a new key for AION_ENCRYPTION_KEYS.

    JSON: key.
    """
    if options.json:
        print_json({"key": generate_key()})
    else:
        print_line(generate_key())


def rekey(
    options: Options, stray: Annotated[list[str] | None, typer.Argument(hidden=True)] = None
) -> None:
    """Encrypt all of the store with the first key in AION_ENCRYPTION_KEYS.

    A folder must have no engine running. JSON: store, records, key_id.
    """
    if stray:  # The usual error would repeat them, and they may be keys.
        raise typer.BadParameter(f"give the keys in {VARIABLE}, and the store with --store")
    location, keyring = options.store_location(), Keyring.load()
    with stoppable(), progress("Rekeying") as advance:
        count = rekey_store(location, keyring, advance)
    assert keyring is not None
    name, key_id = shown(location), keyring.ids[0]
    if options.json:
        print_json({"store": name, "records": count, "key_id": key_id})
    else:
        print_line(f"Rekeyed {count:,} records. {name} needs only the key with the id {key_id}.")
