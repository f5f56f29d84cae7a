apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: gpublame-reports}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 5Gi}}}
