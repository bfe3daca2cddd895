"""Sphinx settings. The reference is made from docstrings, commands' help and the OpenAPI schema."""

import inspect
from typing import Any

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.docutils import SphinxDirective

import aion_actors

project = html_title = "aion-actors"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
highlight_language = "python"
html_theme = "furo"
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_default_options = {
    "members": True,
    "inherited-members": "object, BaseException, str, tuple, BaseDurabilityCapability",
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


def _autodoc(name: str) -> str:
    value = getattr(aion_actors, name)
    if not inspect.isclass(value):
        return f".. auto{'function' if inspect.isfunction(value) else 'data'}:: {name}"
    if issubclass(value, BaseException):
        return f".. autoexception:: {name}\n   :show-inheritance:\n   :no-inherited-members:"
    return f".. autoclass:: {name}"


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
    app.connect("missing-reference", _look_in_package)
