"""Spans, as a collector on loopback receives them."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tapwise_server import tracing
from tapwise_server.process import Server
from tapwise_server.settings import Settings
from tests.support.cluster import Api
from tests.support.references import noise

TRACE, CALLER = "ab" * 16, "cd" * 8


@pytest.mark.acceptance
def test_a_call_and_a_job_join_the_callers_trace(tmp_path, scalers):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(s for r in sent.resource_spans for scope in r.scope_spans for s in scope.spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    assert tracing.tracer is None
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01]).start()
        settings = Settings(
            data_dir=tmp_path, port=0, otlp_endpoint=f"http://127.0.0.1:{collector.server_port}"
        )
        try:
            with Server(settings, [scalers[0][1].path]).in_background() as url:
                api = Api(url, headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})
                api.infer("scaler", noise(2, 2, 6, 6))
                api.finished(api.submit())
        finally:
            collector.shutdown()
    ours = [span for span in spans if span.trace_id.hex() == TRACE]
    names = {span.span_id.hex(): span.name for span in ours} | {CALLER: "caller"}
    call = "POST /v2/models/{name}/infer"
    assert {(names[span.parent_span_id.hex()], span.name) for span in ours} >= {
        ("caller", call),
        *((call, stage) for stage in ("decode", "wait", "compute", "encode")),
        ("POST /api/v1/jobs", "job compile"),
        ("job compile", "starting"),
    }
