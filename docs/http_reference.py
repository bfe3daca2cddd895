"""A Sphinx extension that writes out the HTTP API's OpenAPI schema, and its metrics.

sphinxcontrib-openapi would leave out defaults, the descriptions of objects, and every key that
takes any JSON, such as a signal's payload.
"""

import functools
import json
import textwrap
from collections.abc import Iterator
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from aion_actors.model.status import Status
from aion_actors.operations.forms import Nodes, QueueSummary, RunCount
from aion_actors.protocol.measures import Histogram, Reading
from aion_actors.web import create_app
from aion_actors.web.metrics import Scrape

Schema = dict[str, Any]
_FIELD_OF = {"path": "param", "query": "query", "header": "reqheader"}


@functools.cache
def _openapi() -> Schema:
    return create_app(lambda: None).openapi()


class Routes(SphinxDirective):
    """``.. routes::`` gives every route, in a section for each tag."""

    def run(self) -> list[nodes.Node]:
        by_tag: dict[str, list[str]] = {}
        for path, methods in _openapi()["paths"].items():
            for method, route in methods.items():
                body = textwrap.indent("\n".join(_route(route)), "   ")
                by_tag.setdefault(route["tags"][0], []).append(
                    f".. http:{method}:: {path}\n\n{body}"
                )
        sections = [
            f"{tag.title()}\n{'~' * len(tag)}\n\n" + "\n\n".join(routes)
            for tag, routes in by_tag.items()
        ]
        return self.parse_text_to_nodes("\n\n".join(sections), allow_section_headings=True)


class Objects(SphinxDirective):
    """``.. objects::`` gives every JSON object that a route takes or returns."""

    def run(self) -> list[nodes.Node]:
        lines = []
        for name, schema in _openapi()["components"]["schemas"].items():
            body = textwrap.indent("\n".join(_object(schema)), "   ")
            lines += [f".. _json-{name}:", "", f".. describe:: {name}", "", body, ""]
        return self.parse_text_to_nodes("\n".join(lines))


class Metrics(SphinxDirective):
    """``.. metrics::`` gives every metric, from a scrape that has one of each kind of thing."""

    def run(self) -> list[nodes.Node]:
        times = Histogram().read()
        reading = Reading(times, 0, [("", True, times)], 0, 0, 0, 0, 0, {"": 0}, {"": 0})
        queue = QueueSummary("", 1, None, None, None, False, 0, 0, None, [], ())
        scrape = Scrape(
            [RunCount("", Status.RUNNING, 0)], reading, Nodes(1, [], [], None), [queue], 0
        )
        lines = [".. list-table::", ""]
        for metric in scrape.collect():
            name = metric.name + ("_total" if metric.type == "counter" else "")
            labels = " and ".join(f"``{each}``" for each in metric.samples[-1].labels)
            kind = f"{metric.type}, by {labels}" if labels else metric.type
            lines += [f"   * - ``{name}``", f"     - {metric.documentation} A {kind}."]
        return self.parse_text_to_nodes("\n".join(lines))


def _route(route: Schema) -> Iterator[str]:
    yield route["description"] + "\n"
    for each in route.get("parameters", ()):
        schema = each["schema"] | {"description": each.get("description", "")}
        text = _value(schema, each["required"]).replace(" or null", "", 1)  # A URL has no null.
        yield f":{_FIELD_OF[each['in']]} {each['name']}: {text}"
    if body := route.get("requestBody"):
        yield f":Body: {_type(body['content']['application/json']['schema'])}"
    for status, answer in route["responses"].items():
        if status.isdigit():  # The rest are the errors, which all routes share.
            form = answer.get("content", {}).get("application/json")
            text = answer["description"].replace("Successful Response", "")
            shape = _type(form["schema"]) if form else "" if "content" in answer else "No body."
            yield f":status {status}: {text} {shape}"


def _object(schema: Schema) -> Iterator[str]:
    yield schema.get("description", "") + "\n"
    if "enum" in schema:
        yield f"One of {_type(schema)}."
    for key, value in schema.get("properties", {}).items():
        yield f"* ``{key}``: {_value(value, key in schema.get('required', ()))}"


def _value(schema: Schema, is_required: bool) -> str:
    facts = [_type(schema)]
    for key, words in {"minimum": "at least", "maximum": "at most"}.items():
        if key in schema:
            facts.append(f"{words} {schema[key]:.0f}")
    if schema.get("default") not in (None, "", [], {}):
        facts.append(f"by default ``{json.dumps(schema['default'])}``")
    elif not is_required:
        facts.append("optional")
    return f"{', '.join(facts)}. {schema.get('description', '')}"


def _type(schema: Schema) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f":ref:`{name} <json-{name}>`"
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(f"``{each}``" for each in schema["enum"])
    if schema.get("type") == "array":
        return f"array of {_type(schema.get('items', {}))}"
    kind = schema.get("format") or schema.get("type", "any JSON")
    return kind if isinstance(kind, str) else " or ".join(kind)


def setup(app: Sphinx) -> None:
    app.setup_extension("sphinxcontrib.httpdomain")
    app.add_directive("routes", Routes)
    app.add_directive("objects", Objects)
    app.add_directive("metrics", Metrics)
