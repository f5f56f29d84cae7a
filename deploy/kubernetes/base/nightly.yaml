apiVersion: batch/v1
kind: CronJob
metadata: {name: gpublame-nightly}
spec:
  schedule: "30 1 * * *"
  timeZone: Etc/UTC # The config's `tz`, so that yesterday is over.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      # A missed gate is an answer, and another try would give the same.
      podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [2, 3]}}]}
      template:
        spec:
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}
          automountServiceAccountToken: false
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app.kubernetes.io/name: gpublame}}}
          containers:
            - name: nightly
              image: gpublame
              args: [nightly, --out=/data/reports]
              envFrom: [{configMapRef: {name: gpublame-environment}}, {secretRef: {name: gpublame}}]
              resources: {requests: {cpu: "1", memory: 1Gi}, limits: {memory: 3Gi}}
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: data, mountPath: /data}, {name: config, mountPath: /etc/gpublame}, {name: tmp, mountPath: /tmp}]
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: data-gpublame-0}}
            - {name: config, configMap: {name: gpublame-config}}
            - {name: tmp, emptyDir: {}} # For an hour that does not fit in memory.
