apiVersion: 1
providers:
  - {name: gpublame, type: file, options: {path: /exports/dashboards}}
