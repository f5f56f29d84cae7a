# The store in a bucket: several receivers, whose volumes hold only their logs, and shares of `reduce`
# on any node. Put the AWS variables in the Secret `gpublame`, or give the pods a role.
# Each receiver sees a part of the traffic, so take alerts from `gpublame export rules`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, reports.yaml]
configMapGenerator:
  - name: gpublame-environment
    behavior: merge
    literals: ["GPUBLAME_STORE=s3://your-bucket/gpublame", GPUBLAME_LOG_DIR=/data/log]
replicas: [{name: gpublame, count: 2}]
patches:
  - target: {kind: Job}
    patch: |
      - {op: remove, path: /spec/template/spec/affinity}
      - {op: replace, path: /spec/template/spec/volumes/0, value: {name: data, emptyDir: {}}}
  - target: {kind: CronJob}
    patch: |
      - {op: remove, path: /spec/jobTemplate/spec/template/spec/affinity}
      - {op: replace, path: /spec/jobTemplate/spec/template/spec/volumes/0/persistentVolumeClaim/claimName, value: gpublame-reports}
