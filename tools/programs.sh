#!/usr/bin/env bash
# Installs the real programs that the end-to-end tests run against: programs.sh FOLDER
# A test whose program is missing is skipped, except in CI, where it fails.
set -euo pipefail
folder=$1

debian=()
# Each is a package, or a program and its package.
for entry in prometheus promtool:prometheus prometheus-alertmanager victoria-metrics chromium openssl curl systemd-analyze:systemd npm ip:iproute2; do
  command -v "${entry%:*}" >/dev/null || debian+=("${entry#*:}")
done
if ((${#debian[@]})); then
  if command -v apt-get >/dev/null && ((EUID == 0)); then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${debian[@]}" >/dev/null
  else
    echo "Some tests will be skipped. To run them, install: ${debian[*]}" >&2
  fi
fi

conda=(jaeger seaweedfs minio-server etcd kubernetes-server kubernetes-client docker-compose redis-server
  traefik postgresql rabbitmq-server temporalio-cli caddy)
# The marker lists what was installed, so that a folder gains the packages that were added since.
if [[ $(cat "$folder/ready" 2>/dev/null) != "${conda[*]}" ]]; then
  if command -v micromamba >/dev/null; then
    [[ -d $folder/conda-meta ]] && verb=install || verb=create
    micromamba "$verb" --quiet --yes --prefix "$folder" --channel conda-forge "${conda[@]}"
    echo "${conda[*]}" >"$folder/ready"
  else
    echo "Some tests will be skipped. To run them, install micromamba, which fetches programs from conda-forge." >&2
  fi
fi

if command -v npm >/dev/null; then
  for package in tests/e2e/javascript examples/stacks/node; do
    (
      cd "$(dirname "$0")/../$package"
      [[ node_modules -nt package.json ]] || npm install --silent --no-package-lock --ignore-scripts --no-audit --no-fund
    )
  done
fi
