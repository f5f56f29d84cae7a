apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpublame-agent}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: gpublame-agent}}
  template:
    metadata: {labels: {app.kubernetes.io/name: gpublame-agent}}
    spec:
      # The agent holds the driver open, so it must leave a node for a driver upgrade or a MIG change. The GPU Operator
      # says so by changing the label `deploy.client`, or in older versions the device plugin's. The last three terms are
      # for nodes with no Operator. If Node Feature Discovery does not run there either, label the nodes yourself.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.deploy.client, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
                  - {key: nvidia.com/gpu.deploy.device-plugin, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
                  - {key: nvidia.com/gpu.deploy.device-plugin, operator: DoesNotExist}
                  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
                  - {key: nvidia.com/gpu.deploy.device-plugin, operator: DoesNotExist}
                  - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
                  - {key: nvidia.com/gpu.deploy.device-plugin, operator: DoesNotExist}
                  - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      # Leave this out where `kubectl get runtimeclass nvidia` finds none, or no pod is made.
      runtimeClassName: nvidia
      # NVML shows only the processes that the caller can see. The `baseline` level of Pod Security refuses this;
      # without it, only the memory of each process is lost.
      hostPID: true
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      containers:
        - name: agent
          image: gpublame-node
          args: [agent, "--endpoint=http://gpublame:4318"]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # The runtime mounts NVML for these, and no GPU is taken from a workload.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: GPUBLAME_TOKEN, valueFrom: {secretKeyRef: {name: gpublame, key: GPUBLAME_TOKEN}}}
          resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
