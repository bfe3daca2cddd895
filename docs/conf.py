"""Sphinx settings. The reference is made from docstrings, commands' help and the OpenAPI schema."""

import inspect
import re
import sys
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.domains.python import PyMethod
from sphinx.environment import BuildEnvironment
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.docutils import SphinxDirective

import aion_actors
from aion_actors.model.hints import signature_of

sys.path.append(str(Path(__file__).parent))

project = html_title = "aion-actors"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.typer", "http_reference"]
exclude_patterns = ["_build"]
highlight_language = "python"
html_theme = "furo"
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_default_options = {
    "members": True,
    "inherited-members": "object, BaseException, dict, str, tuple",
}

# A link to a public name must lead somewhere. Other names, as in signatures, stay plain text.
nitpicky = True
nitpick_ignore_regex = [
    ("py:.*", r"(?!aion_actors\.((events|testing|web|sql)\.)?([A-Z]|\w+$)).*"),
]


class PublicNames(SphinxDirective):
    """``.. public:: Engine activity`` documents those names of `aion_actors`, of whatever kind."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self) -> list[nodes.Node]:
        lines = [_autodoc(name) for name in self.arguments[0].split()]
        return self.parse_text_to_nodes("\n".join(lines))


class Method(PyMethod):
    """autodoc garbles ``*args: P.args``, and Sphinx then cannot parse the signature."""

    def get_signatures(self) -> list[str]:
        return [each.replace(": ~typing.~P", "") for each in super().get_signatures()]


def _autodoc(name: str) -> str:
    value = getattr(aion_actors, name)
    if inspect.isfunction(value):
        return f".. autofunction:: {name}"
    if not inspect.isclass(value):
        # A constant's docstring is in the source of the module that defines it.
        home = ModuleAnalyzer.for_module(f"aion_actors.{aion_actors._HOME_OF[name]}")
        return "\n   ".join([f".. data:: {name}", "", *home.find_attr_docs()["", name]])
    if issubclass(value, BaseException):
        return f".. autoexception:: {name}\n   :show-inheritance:\n   :no-inherited-members:"
    if name == "Client":  # Its verbs are those of `Engine`.
        return f".. autoclass:: {name}\n   :no-inherited-members:"
    return f".. autoclass:: {name}"


def _tidy_signature(
    app: Sphinx, what: str, name: str, value: Any, options: Any, signature: str | None, *_: Any
) -> tuple[str, None] | None:
    """Hide the constructors that programs do not call. An event's stays, as its list of fields."""
    if what not in ("class", "exception") or not signature:
        return None
    text = value.__doc__ or ""
    arguments = list(signature_of(value.__init__).parameters)[1:]
    if "Args:" in text or all(f"`{each}`" in text for each in arguments) or _is_event(value):
        return re.sub(r"<class '(\w+)'>", r"\1", signature), None
    return "", None


def _add_family(app: Sphinx, what: str, name: str, value: Any, _: Any, lines: list[str]) -> None:
    if _is_event(value) and hasattr(value, "family"):
        lines += ["", f"Its family is ``{value.family}``.", ""]


def _is_event(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, aion_actors.events.Event)


def _leave_members_out_of_contents(
    app: Sphinx, domain: str, kind: str, body: nodes.Element
) -> None:
    """They would swamp the sidebar, and Sphinx copies the whole list for every page."""
    if kind in ("method", "attribute", "property"):
        body.parent["no-contents-entry"] = True


def _match_names_exactly(app: Sphinx, document: nodes.document) -> None:
    """Sphinx would take an error for the event of its name, and ``type`` for some attribute."""
    for node in document.findall(pending_xref):
        if node["reftarget"] in ("type", *aion_actors.__all__):
            node.attributes.pop("refspecific", None)


def _look_in_package(
    app: Sphinx, env: BuildEnvironment, node: pending_xref, text: nodes.Element
) -> Any:
    """Let `Engine` be a link from any page, and from the docstrings of any module."""
    if node.get("refdomain") != "py":
        return None
    target = f"aion_actors.{node['reftarget']}"
    python = env.domains.python_domain
    return python.resolve_xref(env, node["refdoc"], app.builder, "obj", target, node, text)


def setup(app: Sphinx) -> None:
    app.add_directive("public", PublicNames)
    app.add_directive_to_domain("py", "method", Method, override=True)
    app.connect("autodoc-process-signature", _tidy_signature)
    app.connect("autodoc-process-docstring", _add_family)
    app.connect("object-description-transform", _leave_members_out_of_contents)
    app.connect("doctree-read", _match_names_exactly)
    app.connect("missing-reference", _look_in_package)
