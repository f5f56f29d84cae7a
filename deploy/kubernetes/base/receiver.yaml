apiVersion: v1
kind: Service
metadata:
  name: gpublame
  labels: {app.kubernetes.io/name: gpublame}
spec:
  selector: {app.kubernetes.io/name: gpublame}
  ports: [{name: grpc, port: 4317, appProtocol: grpc}, {name: http, port: 4318}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: gpublame}
spec:
  serviceName: gpublame
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: gpublame}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpublame}
      # Many Prometheus configs find pods by these, and must then send the token. The Prometheus Operator needs ../service-monitor.yaml instead.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "4318"}
    spec:
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      containers:
        - name: serve
          image: gpublame
          # With dcgm-exporter, add --scrape and its headless Service, and leave the agent out.
          args: [serve, --grpc=0.0.0.0:4317, --http=0.0.0.0:4318]
          envFrom: [{configMapRef: {name: gpublame-environment}}, {secretRef: {name: gpublame}}]
          env: [{name: GPUBLAME_TOKEN, valueFrom: {secretKeyRef: {name: gpublame, key: GPUBLAME_TOKEN}}}]
          ports: [{name: grpc, containerPort: 4317}, {name: http, containerPort: 4318}]
          readinessProbe: {httpGet: {path: /readyz, port: http}}
          resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: config, mountPath: /etc/gpublame}]
      volumes: [{name: config, configMap: {name: gpublame-config}}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
