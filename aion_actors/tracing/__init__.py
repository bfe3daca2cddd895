"""OpenTelemetry spans for runs and attempts. OpenTelemetry is imported only if ``tracing`` is on.

The setting ``tracing`` is True for the global provider, or a ``TracerProvider`` of the SDK. While
the global provider is not the SDK's, the engine warns once and makes no spans.

**A run's span** is named ``workflow <type>``. It is emitted after the commit that ends the run, and
never twice. It has ``aion.workflow.id``, ``aion.workflow.type``, ``aion.workflow.version``,
``aion.run.id``, and ``aion.run.status`` as in `RunEnd`. It is an error if the run failed, timed out
or was terminated. Until the run ends, a viewer shows its attempts with their parent missing, and
tail sampling sees a long run in parts.

**An attempt's span** is named ``activity <name>``. It has the same ids, ``aion.activity.name``,
``aion.activity.ordinal``, ``aion.activity.attempt`` and ``aion.activity.outcome``. That is
``completed``, ``cancelled`` or ``interrupted``, or as errors ``failed`` or ``timed_out``. The span
is current in the activity's body. In another process or a ``Worker(tracing=True)`` it is a remote
parent, so that process needs its own provider. Workers in other languages get it as the header
``traceparent``. An attempt that a kill cuts off has no span.

An error's ``error.type`` and description are the name of what was raised, or the run's status.
Spans hold no arguments, results, messages or tracebacks. Their times are by the engine's clock.

**Parents.** A run goes under its caller's span, which travels with its flags in the headers
``traceparent`` and ``tracestate``. A child goes under its parent. A retry goes beside the run
before, with a link. Continue-as-new begins a new trace with a link, so that no trace is endless,
and scheduled runs and entities begin their own. Messages carry no context, and baggage is not kept.

**Sampling.** The sampler is asked once for each run, with its parent's span, and the stored
decision holds for the run's attempts and retries in any later engine. A run that began with tracing
off has none, so each engine asks its own sampler. A sampler's attributes are not kept, and
``RECORD_ONLY`` counts as a drop. A run's span id, and its trace id if it has no parent, are hashes
of its run id. The ``trace`` field of its first event stores ``span``, ``parent`` and ``previous``
as ``traceparent`` values, each with its ``tracestate`` under a name such as ``span_state``.

**Losses.** Spans are ended on a thread of their own, so a slow exporter delays no run, but the
sampler and a processor's ``on_start`` must not block. A span is lost if the process dies before the
export, if a commit that seemed to fail had reached the disk, or if 50,000 are waiting. Closing the
engine waits up to five seconds to flush them.
"""
