"""From the word that names a workflow to what a start is given."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from aion_actors.cli.options import Options, prints_aside
from aion_actors.cli.project.user_code import naming_the_line
from aion_actors.config.imports import Importer
from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.model.misfits import brief
from aion_actors.operations.verbs import Operations
from aion_actors.workflow.definition import WorkflowFunction, definition_of
from aion_actors.workflow.registry import Registry

WORKFLOW_HELP = "A workflow's name, or module:Name."
WorkflowWord = Annotated[str, typer.Argument(metavar="WORKFLOW", help=WORKFLOW_HELP)]

_IMPORT_PATH = re.compile(r"([^\W\d]\w*)[\w.]*:[\w.]+")


def find_workflow(options: Options, operations: Operations, word: str) -> Any:
    """Its name if an engine is up to check the start. Else its code, where that can be found."""
    # A store that is named alone may have nothing to do with the current folder's project.
    file = options.config_file() if options.store is None else options.config
    has_engine = operations.has_engine()
    if found := _IMPORT_PATH.fullmatch(word):
        importer = Importer(Path.cwd() if file is None else Path(file).absolute().parent)
        # A workflow's own name may have a colon, if there is anything to check it against.
        if importlib.util.find_spec(found[1]) or not (has_engine or file):
            with prints_aside(), naming_the_line():
                code = importer.attribute(word)
            name = definition_of(code).name
            return name if has_engine else code
    if has_engine or file is None:
        return word
    with naming_the_line():
        registry = options.load_config().registry
    return _configured(registry, operations, word, file)


def _configured(registry: Registry, operations: Operations, name: str, file: str) -> Any:
    if name not in registry.names:
        hint = nearest(name, registry.names)
        raise InvalidValue(f"the modules in {file} have no workflow {brief(name)}; {hint}")
    registry.route(name, operations.routed_version(name))
    definition = registry.startable(name)
    return definition.owner or WorkflowFunction(definition)
