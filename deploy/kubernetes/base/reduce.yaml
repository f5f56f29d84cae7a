# Computes the last week's hours in four shares, when it is started by hand:
#   kubectl create job --from=cronjob/gpublame-reduce gpublame-reduce
# It is a suspended CronJob, because a Job cannot be changed, and so would refuse a new image or config.
apiVersion: batch/v1
kind: CronJob
metadata: {name: gpublame-reduce}
spec:
  suspend: true
  schedule: "@weekly"
  jobTemplate:
    spec:
      completionMode: Indexed
      completions: 4 # The N of --shard.
      parallelism: 4
      ttlSecondsAfterFinished: 3600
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
            - name: reduce
              image: gpublame
              args: [reduce, --since=-7d, "--shard=$(JOB_COMPLETION_INDEX)/4"]
              envFrom: [{configMapRef: {name: gpublame-environment}}, {secretRef: {name: gpublame}}]
              resources: {requests: {cpu: "1", memory: 1Gi}, limits: {memory: 3Gi}}
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: data, mountPath: /data}, {name: config, mountPath: /etc/gpublame}, {name: tmp, mountPath: /tmp}]
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: data-gpublame-0}}
            - {name: config, configMap: {name: gpublame-config}}
            - {name: tmp, emptyDir: {}} # For an hour that does not fit in memory.
