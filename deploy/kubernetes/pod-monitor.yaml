apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tierwise
spec:
  jobLabel: app.kubernetes.io/name  # the rules expect job="tierwise"
  selector:
    matchLabels:
      app.kubernetes.io/name: tierwise
      app.kubernetes.io/component: proxy
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: tierwise, key: TIERWISE_ADMIN_KEY}
