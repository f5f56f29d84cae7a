# Serves the folder of `nightly`, read-only and within the cluster. It asks for no password, so put your own
# Ingress before it, and give that address as `base_url` under [report].
apiVersion: v1
kind: Service
metadata: {name: gpublame-reports}
spec:
  selector: {app.kubernetes.io/name: gpublame-reports}
  ports: [{name: http, port: 8081}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpublame-reports}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: gpublame-reports}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpublame-reports}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app.kubernetes.io/name: gpublame}}}
      containers:
        - name: caddy
          image: caddy:2.10
          command: [caddy, file-server, --root, /srv, --listen, ":8081"]
          ports: [{name: http, containerPort: 8081}]
          resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 128Mi}}
          # The image's binary carries this capability, and cannot be started without it.
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}}
          # It sees only the reports, and nothing of the store.
          volumeMounts: [{name: data, mountPath: /srv, subPath: reports, readOnly: true}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: data-gpublame-0}}]
