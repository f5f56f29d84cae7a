# One receiver with the store on its volume. The jobs run on its node, and share that volume.
# Push the two images of the Dockerfile, and name them with `kustomize edit set image`.
# The Secret `gpublame` gives every pod its environment, and must hold GPUBLAME_TOKEN:
#   kubectl create secret generic gpublame --from-literal=GPUBLAME_TOKEN=$(openssl rand -hex 32)
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [receiver.yaml, agent.yaml, nightly.yaml, reduce.yaml, reports.yaml]
configMapGenerator:
  - name: gpublame-config
    files: [gpublame.toml]
  - name: gpublame-environment
    literals: [GPUBLAME_STORE=/data/store, GPUBLAME_CONFIG=/etc/gpublame/gpublame.toml]
