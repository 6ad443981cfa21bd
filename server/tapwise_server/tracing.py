"""OpenTelemetry spans. Until `start` is given an endpoint, none is made and the SDK is not imported."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tapwise_server.settings import Settings

_W3C = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 5
tracer: trace.Tracer | None = None
"""None while tracing is off. It is not the global one, which belongs to whoever embeds the server."""


def start(settings: Settings, service: str) -> Callable[[], None]:
    """Gives what stops it, and sends the last spans."""
    global tracer
    names = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not (settings.otlp_endpoint or any(map(os.environ.get, names))):
        return lambda: None
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    about = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or service}
    provider = TracerProvider(resource=Resource.create(about), shutdown_on_exit=False)
    given = settings.otlp_endpoint
    url = given and given.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_FLUSH_SECONDS)))
    tracer = provider.get_tracer("tapwise", metadata.version("tapwise"))

    def stop() -> None:
        global tracer
        tracer = None
        provider.shutdown()

    return stop


@contextmanager
def span(name: str, parent: Mapping[str, str], kind: trace.SpanKind) -> Iterator[trace.Span]:
    """`parent` may hold a `traceparent` and a `tracestate`."""
    if tracer is None:
        yield trace.INVALID_SPAN
        return
    with tracer.start_as_current_span(name, _W3C.extract(parent, context.Context()), kind) as opened:
        yield opened


def stage(name: str, started: float, ended: float) -> None:
    """A finished part of the current span. Its times are on the monotonic clock."""
    if tracer is not None:
        offset = time.time_ns() - time.monotonic_ns()
        tracer.start_span(name, start_time=offset + int(started * 1e9)).end(offset + int(ended * 1e9))


def describe(attributes: Mapping[str, Any], error: str | None = None) -> None:
    """Of the current span."""
    if tracer is not None:
        current = trace.get_current_span()
        current.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if error:
            current.set_status(trace.StatusCode.ERROR, error)


def traceparent() -> str | None:
    """Of the current span, for a job to keep."""
    _W3C.inject(carrier := dict[str, str]())
    return carrier.get("traceparent")


def follow(parent: str | None) -> None:
    """For a job's process, so that the jobs that it queues join its trace."""
    context.attach(_W3C.extract({"traceparent": parent or ""}))
