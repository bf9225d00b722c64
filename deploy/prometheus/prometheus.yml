global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [recording.yml, alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: tierwise
    authorization:
      credentials_file: /run/secrets/tierwise_admin_key
    # Each replica by its own address: through a load balancer, their counters would mix.
    dns_sd_configs:
      - {names: [proxy], type: A, port: 8080}
