# Add this folder to the `components` of a kustomization that has ../base or ../bucket among its resources.
# The Secret `gpublame-tls` holds tls.crt, tls.key and ca.crt, as cert-manager writes them, for the name `gpublame`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-cert=/etc/tls/tls.crt}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-key=/etc/tls/tls.key}
      - {op: add, path: /spec/template/spec/containers/0/readinessProbe/httpGet/scheme, value: HTTPS}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: tls, mountPath: /etc/tls}}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: tls, secret: {secretName: gpublame-tls}}}
      - {op: add, path: /spec/template/metadata/annotations/prometheus.io~1scheme, value: https}
  - target: {kind: DaemonSet}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: "--endpoint=https://gpublame:4318"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-ca=/etc/tls/ca.crt}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts, value: [{name: tls, mountPath: /etc/tls}]}
      - op: add
        path: /spec/template/spec/volumes
        value: [{name: tls, secret: {secretName: gpublame-tls, items: [{key: ca.crt, path: ca.crt}]}}]
