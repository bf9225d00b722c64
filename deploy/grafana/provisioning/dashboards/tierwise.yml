apiVersion: 1
providers:
  - name: tierwise
    folder: tierwise
    type: file
    options: {path: /etc/grafana/dashboards}
