route:
  receiver: chat
  group_by: [alertname, route]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: ['severity="critical"']
      receiver: chat  # or one with `pagerduty_configs`, `opsgenie_configs` and the like
      group_wait: 10s
      group_interval: 1m
      repeat_interval: 4h

# A cause hides its symptoms. Nothing hides a breach.
inhibit_rules:
  - source_matchers: ['alertname="TierwiseDown"']
    target_matchers: ['alertname="TierwiseReplicaDown"']
  - source_matchers: ['alertname="TierwiseBlind"']
    target_matchers: ['alertname=~"TierwiseAuditBacklog|TierwiseAuditBudget"']
    equal: [route]
  - source_matchers: ['alertname="TierwiseRouteFailing"']
    target_matchers: ['alertname=~"TierwiseRequestsFailing|TierwiseModelFailing"']
    equal: [route]

receivers:
  - name: chat
    slack_configs:
      - api_url_file: /run/secrets/page_url
        send_resolved: true
        title: '[{{ .Status | toUpper }}] {{ .CommonLabels.alertname }}'
        fallback: '[{{ .Status | toUpper }}] {{ .CommonLabels.alertname }} {{ .CommonLabels.route }}'
        text: |-
          {{ range .Alerts.Firing }}{{ .Annotations.summary }}. {{ .Annotations.action }}
          {{ with .Annotations.upstream_error }}Latest upstream error: {{ . }}
          {{ end }}{{ end }}{{ range .Alerts.Resolved }}Over: {{ .Annotations.summary }}.
          {{ end }}
