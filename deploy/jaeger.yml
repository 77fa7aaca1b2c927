# Jaeger for compose. It keeps the latest traces in memory, and a trace has spans for every round.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  batch:

exporters:
  jaeger_storage_exporter: {trace_storage: latest}

extensions:
  jaeger_storage:
    backends:
      latest:
        memory: {max_traces: 1000}
  jaeger_query:
    storage: {traces: latest}
    http: {endpoint: "0.0.0.0:16686"}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces: {receivers: [otlp], processors: [batch], exporters: [jaeger_storage_exporter]}
