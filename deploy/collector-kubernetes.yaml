# Merge this after collector.yaml: otelcol --config yours.yaml --config collector.yaml --config collector-kubernetes.yaml
#
# It adds the pod and the node to gpublame's copy, which is what ties a call to dcgm-exporter's GPU.
# The Collector needs the k8s_attributes processor, and the right to list and watch pods and namespaces.
# Older Collectors spell its name without the underscore.
processors:
  k8s_attributes/gpublame:
    extract:
      metadata: [k8s.namespace.name, k8s.pod.name, k8s.node.name]

service:
  pipelines:
    # It finds the pod by the connection's address, which is lost in a batch, so it comes first.
    traces/gpublame:
      processors: [k8s_attributes/gpublame, batch/gpublame]
    metrics/gpublame:
      processors: [k8s_attributes/gpublame, batch/gpublame]
