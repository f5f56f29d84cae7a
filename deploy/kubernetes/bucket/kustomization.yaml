# The store in a bucket: several receivers, whose volumes hold only their logs, and shares of `reduce`
# on any node. Put the AWS variables in the Secret `gpublame`, or give the pods a role.
#
# Each agent keeps to one receiver, so that receiver's alerts on its GPUs are whole. Each receiver sees only
# a part of the traces, so take `breach_rate` and `failure_rate` from `gpublame export rules`, which sums them.
# The other exported rules need dcgm-exporter.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, reports-volume.yaml]
configMapGenerator:
  - name: gpublame-environment
    behavior: merge
    literals: ["GPUBLAME_STORE=s3://your-bucket/gpublame", GPUBLAME_LOG_DIR=/data/log]
replicas: [{name: gpublame, count: 2}]
patches:
  - target: {kind: Service, name: gpublame}
    patch: |
      - {op: add, path: /spec/sessionAffinity, value: ClientIP}
  - target: {kind: CronJob, name: gpublame-reduce}
    patch: |
      - {op: remove, path: /spec/jobTemplate/spec/template/spec/affinity}
      - {op: replace, path: /spec/jobTemplate/spec/template/spec/volumes/0, value: {name: data, emptyDir: {}}}
  - target: {kind: CronJob, name: gpublame-nightly}
    patch: |
      - {op: replace, path: /spec/jobTemplate/spec/template/spec/affinity/podAffinity/requiredDuringSchedulingIgnoredDuringExecution/0/labelSelector/matchLabels/app.kubernetes.io~1name, value: gpublame-reports}
      - {op: replace, path: /spec/jobTemplate/spec/template/spec/volumes/0/persistentVolumeClaim/claimName, value: gpublame-reports}
  # The receivers do not share this volume, so here a live diagnosis writes no page.
  - target: {kind: Deployment, name: gpublame-reports}
    patch: |
      - {op: remove, path: /spec/template/spec/affinity}
      - {op: replace, path: /spec/template/spec/volumes/0/persistentVolumeClaim/claimName, value: gpublame-reports}
