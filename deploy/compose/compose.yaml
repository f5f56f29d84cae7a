# One GPU host, with the NVIDIA Container Toolkit:
#   export GPUBLAME_TOKEN=$(openssl rand -hex 32); NODE_NAME=$(hostname) docker compose up --build
# Whatever sends traces needs that token. Every port is published on loopback alone. Grafana is on port 3000.
name: gpublame

x-after-exports: &after-exports
  restart: unless-stopped
  depends_on: {exports: {condition: service_completed_successfully}}

services:
  gpublame:
    <<: *after-exports
    image: gpublame
    pull_policy: never
    command: [serve, --grpc=0.0.0.0:4317, --http=0.0.0.0:4318, --token-file=/run/secrets/token, "--scrape=http://dcgm-exporter:9400/metrics"]
    secrets: [token]
    stop_grace_period: 1m
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["data:/data"]

  # Writes the files that the three below read. Only this service builds the image, since two builds of one tag collide.
  exports:
    image: gpublame
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    entrypoint: [sh, -ec]
    command:
      - |
        gpublame export dcgm --version 3.3.5 --out counters.csv
        gpublame export rules --out rules.yml
        env -u GPUBLAME_STORE gpublame export grafana --out dashboards
    volumes: ["exports:/data"]

  dcgm-exporter:
    <<: *after-exports
    image: nvidia/dcgm-exporter:3.3.5-3.4.1-ubuntu22.04
    command: [-f, /exports/counters.csv, -c, "5000"]
    # Without it the samples name the container's id as their host, and match no span's `host.name`.
    environment: [NODE_NAME]
    cap_add: [SYS_ADMIN] # The PROF counters need it.
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}
    volumes: ["exports:/exports:ro"]

  # The folder of `docker compose run --rm gpublame nightly --out /data/reports`. It asks for no password, so put
  # your own proxy before it, and give that address as `base_url` under [report].
  reports:
    image: caddy:2.10
    profiles: [reports]
    restart: unless-stopped
    command: [caddy, file-server, --root, /srv, --listen, ":8081"]
    ports: ["127.0.0.1:8081:8081"]
    # It sees only the reports, and nothing of the store.
    volumes: [{type: volume, source: data, target: /srv, read_only: true, volume: {subpath: reports}}]

  prometheus:
    <<: *after-exports
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [token]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro", "exports:/exports:ro", "prometheus:/prometheus"]

  grafana:
    <<: *after-exports
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/gpublame.yml:ro
      - exports:/exports:ro

secrets: {token: {environment: GPUBLAME_TOKEN}}
volumes: {data: {}, exports: {}, prometheus: {}}
