# Makes the Prometheus Operator scrape every receiver, which the dashboards and the rule `breach_rate` need.
# Apply it in gpublame's namespace, with the labels that your Prometheus's serviceMonitorSelector asks for.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: gpublame}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: gpublame}}
  endpoints:
    - port: http
      interval: 15s
      authorization: {credentials: {name: gpublame, key: GPUBLAME_TOKEN}}
      # scheme: https
      # tlsConfig: {serverName: gpublame, ca: {secret: {name: gpublame-tls, key: ca.crt}}}
