"""A span for each attempt, on OpenTelemetry's API. The SDK is the application's to set up."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiodefer._callbacks import leaves
from aiodefer._checks import show
from aiodefer._errors import missing_extra
from aiodefer._loop.middleware import Middleware
from aiodefer._policy import Recurring
from aiodefer._policy.snooze import snooze_in
from aiodefer._state.run import Run

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise missing_extra(__name__, "opentelemetry-api", "opentelemetry") from error

__all__ = ["tracing"]

# Not the global propagator: that would store baggage too, and may differ between processes.
_W3C = TraceContextTextMapPropagator()


def tracing(tracer_provider: trace.TracerProvider | None = None) -> Middleware:
    """Middleware that makes a span for each attempt, named after its job.

    A one-shot job's is a child of the span that scheduled it. Each run of a series starts a trace
    of its own, linked to that span. For stored jobs, give it to the processes that schedule too.

    Args:
        tracer_provider: By default the global one, which may be set later.
    """
    if tracer_provider is not None and not isinstance(tracer_provider, trace.TracerProvider):
        raise TypeError(
            f"tracer_provider must be a TracerProvider, not {show(tracer_provider)}; write "
            "middleware=[tracing()] for the global one"
        )
    return _Tracing(trace.get_tracer("aiodefer", tracer_provider=tracer_provider))


class _Tracing:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    @contextmanager
    def __call__(self, run: Run) -> Iterator[None]:
        origin = _origin_of(run)
        parent, links = trace.set_span_in_context(origin, Context()), []
        if isinstance(run.job.trigger, Recurring):  # Or one trace would grow for ever.
            parent = Context()
            if origin.get_span_context().is_valid:
                links.append(trace.Link(origin.get_span_context()))
        span = self._tracer.start_span(
            run.job.name, parent, trace.SpanKind.CONSUMER, _attributes_of(run), links
        )
        with trace.use_span(
            span, end_on_exit=True, record_exception=False, set_status_on_exception=False
        ):
            outcome = "succeeded"
            try:
                yield
            except Exception as error:
                outcome = "failed" if snooze_in(error) is None else "snoozed"
                if outcome == "failed":
                    with suppress(Exception):  # Its `__str__` must not replace the job's error.
                        span.record_exception(error)
                    _mark_as_failed(span, type(error))
                raise
            except BaseException as error:  # A step that waits leaves its task by such a one.
                outcome = getattr(next(leaves(error)), "_outcome", "interrupted")
                raise
            finally:
                if run._attempt.is_timed_out and outcome != "failed":
                    outcome = "failed"
                    _mark_as_failed(span, TimeoutError)
                span.set_attribute("aiodefer.outcome", outcome)

    def _note_origin(self) -> str | None:
        """Called by a `DurableScheduler` as it stores a job, which then keeps the text."""
        carrier: dict[str, str] = {}
        _W3C.inject(carrier)
        return json.dumps(carrier) if carrier else None


def _origin_of(run: Run) -> trace.Span:
    """The span that scheduled the job. It is an invalid one if there was none."""
    if run.stored_id is None:
        return trace.get_current_span()  # A run has a copy of its caller's context.
    with suppress(Exception):  # A damaged carrier costs the parent, and not the job.
        return trace.get_current_span(_W3C.extract(json.loads(run._trace or "{}"), Context()))
    return trace.INVALID_SPAN


def _attributes_of(run: Run) -> dict[str, str | int]:
    """Neither arguments nor keys, which may be personal."""
    return {
        "aiodefer.job.id": run.job.id if run.stored_id is None else run.stored_id,
        "aiodefer.attempt": run.attempt,
        "aiodefer.slot_at": run.slot_at.isoformat(),
    }


def _mark_as_failed(span: trace.Span, kind: type[Exception]) -> None:
    span.set_attribute("error.type", kind.__qualname__)
    span.set_status(trace.StatusCode.ERROR, kind.__qualname__)
