"""An OTLP receiver, over HTTP and gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass
class Received:
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    service: str
    pid: int
    events: list[str]


class Collector:
    def __init__(self):
        self.spans = []

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id == trace_id]

    def Export(self, request, context):
        for group in request.resource_spans:
            resource = {item.key: item.value for item in group.resource.attributes}
            source = resource["service.name"].string_value, resource["process.pid"].int_value
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                events = [event.name for event in span.events]
                self.spans.append(Received(*ids, span.name, *source, events))
        return trace_service_pb2.ExportTraceServiceResponse()

    @contextmanager
    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.stop(0)

    @contextmanager
    def over_http(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                size = int(self.headers["Content-Length"])
                if len(body := self.rfile.read(size)) < size:
                    return  # its sender was killed
                collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()
