# Merge this into an OpenTelemetry Collector's config: otelcol --config yours.yaml --config collector.yaml
#
# It adds pipelines on your `otlp` receiver, so gpublame gets its copy before any sampling processor.
# A tail sampler keeps the slow traces, which would raise the breach rate, spoil the baseline and hide
# the load. The copy passes by your other processors too. On Kubernetes, add collector-kubernetes.yaml,
# or the spans will not name their pods.
processors:
  batch/gpublame:
    send_batch_max_size: 8192

exporters:
  # Before version 0.144 this exporter is called `otlp`.
  otlp_grpc/gpublame:
    endpoint: gpublame:4317
    tls: {insecure: true}
    # The receiver's token must be in the Collector's environment.
    headers: {authorization: "Bearer ${env:GPUBLAME_TOKEN}"}

service:
  pipelines:
    traces/gpublame:
      receivers: [otlp]
      processors: [batch/gpublame]
      exporters: [otlp_grpc/gpublame]
    # gpublame keeps the metrics of GPUs and of allocators, and passes over the rest.
    metrics/gpublame:
      receivers: [otlp]
      processors: [batch/gpublame]
      exporters: [otlp_grpc/gpublame]
