import functools

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.engine.tracing.programs import WORKFLOWS
from tests.support import wait_for


class Collector:
    """A provider of the real SDK, and the spans that it has exported."""

    def __init__(self, **options):
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.tracer = self.provider.get_tracer("test")
        self._exporter = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def all(self):
        return self._exporter.get_finished_spans()

    def named(self, name, count):
        def found():
            return [span for span in self.all() if span.name == name]

        wait_for(lambda: len(found()) >= count)
        assert len(found()) == count
        return found()

    def one(self, name):
        return self.named(name, 1)[0]


def is_under(child, parent):
    ids = (parent.context.trace_id, parent.context.span_id)
    return (child.context.trace_id, child.parent.span_id) == ids


@pytest.fixture
def spans():
    return Collector()


@pytest.fixture
def open_traced(open_engine, spans):
    """Calling it again is a restart."""
    return functools.partial(open_engine, *WORKFLOWS, tracing=spans.provider)
