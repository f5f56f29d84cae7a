apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpublame-agent}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: gpublame-agent}}
  template:
    metadata: {labels: {app.kubernetes.io/name: gpublame-agent}}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      # Leave this out where NVIDIA's runtime is the default one.
      runtimeClassName: nvidia
      # NVML shows only the processes that the caller can see.
      hostPID: true
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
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
            - {name: GPUBLAME_TOKEN, valueFrom: {secretKeyRef: {name: gpublame, key: GPUBLAME_TOKEN, optional: true}}}
          resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
