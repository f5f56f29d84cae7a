global:
  scrape_interval: 5s
rule_files: [/exports/rules.yml]
scrape_configs:
  - job_name: gpublame
    static_configs: [{targets: ["gpublame:4318"]}]
    authorization: {credentials_file: /run/secrets/token}
  - job_name: dcgm-exporter
    static_configs: [{targets: ["dcgm-exporter:9400"]}]
