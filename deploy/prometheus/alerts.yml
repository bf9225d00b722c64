# docs/paging.md#runbooks has a runbook for each.
groups:
  - name: tierwise-quality
    rules:
      # The detector has already weighed the evidence, so there is nothing to wait for.
      - alert: TierwiseBreach
        expr: route_workload:tierwise_breach:max == 1
        labels: {severity: critical}
        annotations:
          summary: >-
            Route {{ $labels.route }} has an open quality
            incident{{ with $labels.workload }} in workload {{ . }}{{ end }}
          action: >-
            Run `tierwise status` for the evidence, and read the disagreements in /ui. Look for a
            changed model, prompt or kind of traffic.

      - alert: TierwiseBlind
        expr: route_state:tierwise_route_state:max{state="blind"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Route {{ $labels.route }} is getting no verdicts
          action: >-
            Run `tierwise status` for the cause: a spent audit budget, no worker, or a failing
            reference or judge.

      - alert: TierwiseAuditBacklog
        expr: max by (route) (tierwise_audit_oldest_pending_seconds) > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An audit of route {{ $labels.route }} has waited {{ $value | humanizeDuration }}
          action: Check that a worker is running, then add workers or raise limits.audits_at_once.

  - name: tierwise-money
    rules:
      # Learning, probing, a retreat and `mode: observe` all cost extra by design. The median
      # keeps one downward revision of earlier requests' baseline cost from counting as a loss.
      - alert: TierwiseNegativeSavings
        expr: |
          delta(route:tierwise_net_saving_usd:max[6h]) < -0.01
          and quantile_over_time(0.5, delta(route:tierwise_net_saving_usd:max[15m])[6h:15m]) <= 0
          unless on (route) max_over_time(
            route_state:tierwise_route_state:max{state!~"ok|inconclusive"}[6h]
          ) == 1
          unless on (route) tierwise_observed_cheap_ratio
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Route {{ $labels.route }} has cost more than its last tier alone for 6 hours
          action: >-
            See on the Money dashboard whether drafts or audits eat the saving. Lower audit.rate,
            leave the threshold to autopilot, or set mode to bypass.

      # No wrong answer is implied, so this is never critical. It resolves after 6 hours.
      - alert: TierwiseAcceptanceDropped
        expr: |
          time() - max by (route, workload) (
            max_over_time(tierwise_workload_acceptance_dropped_timestamp_seconds[6h]) > 0
          ) < 6 * 3600
          or on (route)
          time() - max by (route) (max_over_time(tierwise_acceptance_dropped_timestamp_seconds[6h]) > 0)
          < 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: >-
            Route {{ $labels.route }} accepts fewer drafts than
            before{{ with $labels.workload }} in workload {{ . }}{{ end }}, so it saves less
          action: >-
            Run `tierwise status` for the event. Look for harder traffic, a changed prompt or a
            changed cheap model.

      # Pacing aims to use the budget by midnight UTC, so only an early 90% is news.
      - alert: TierwiseAuditBudget
        expr: |
          max by (route) (tierwise_audit_spent_today_usd) / max by (route) (tierwise_audit_budget_usd > 0)
          > 0.9
          and on () hour() < 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Route {{ $labels.route }} has spent {{ $value | humanizePercentage }} of today's audit
            budget early
          action: Raise audit.daily_usd. Once it is spent, the route is blind until midnight UTC.

      - alert: TierwiseKeyBudget
        expr: |
          max by (key) (tierwise_key_spent_usd) / max by (key) (tierwise_key_budget_usd > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Key {{ $labels.key }} has spent {{ $value | humanizePercentage }} of its budget
          action: >-
            Run `tierwise keys list`, and tell the key's owner or raise its budget before its
            requests are refused.

  - name: tierwise-operations
    rules:
      - alert: TierwiseDown
        expr: absent(up{job="tierwise"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No tierwise replica can be scraped
          action: >-
            Read the error on Prometheus's targets page. A 401 means that its copy of the admin key
            is wrong; otherwise read the proxy's log.

      - alert: TierwiseReplicaDown
        expr: up{job="tierwise"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} cannot be scraped
          action: Read that replica's log, and check its memory limit.

      - alert: TierwiseDatabaseDown
        expr: min(tierwise_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot reach the database
          action: >-
            Restore the database. Requests are still answered, but nothing is audited and rows wait
            in memory.

      - alert: TierwiseRedisDown
        expr: max(tierwise_redis_down) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot reach Redis
          action: Restore Redis. Requests are still answered.

      # The gauge is independent of the route's state, where `breach` and `blind` outrank it.
      - alert: TierwiseRouteFailing
        expr: |
          max by (route) (tierwise_request_failure_ratio)
          and on (route) tierwise_route_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the latest requests to {{ $labels.route }} failed
          action: Run `tierwise check`, and look at the provider's status, your key and your quota.
          upstream_error: &request_error >-
            {{ with printf "tierwise_upstream_error_info{route=%q, purpose='request'}" $labels.route
            | query }}{{ with first . }}{{ .Labels.model }}, {{ .Labels.code }}:
            {{ .Labels.message }}{{ end }}{{ end }}

      - alert: TierwiseModelFailing
        expr: |
          max by (route, model, purpose) (tierwise_model_failure_ratio)
          and on (route, model, purpose) tierwise_model_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the latest {{ $labels.purpose }} calls to
            {{ $labels.model }} on {{ $labels.route }} failed
          action: Run `tierwise check`, and fix the model's name, key or settings.
          upstream_error: >-
            {{ with printf "tierwise_upstream_error_info{route=%q, model=%q, purpose=%q}"
            $labels.route $labels.model $labels.purpose | query }}{{ with first . }}{{ .Labels.model }},
            {{ .Labels.code }}: {{ .Labels.message }}{{ end }}{{ end }}

      - alert: TierwiseRequestsRejected
        expr: |
          route:tierwise_rejected:rate5m
          / (route:tierwise_rejected:rate5m + sum by (route) (route_tier:tierwise_requests:rate5m)) > 0.5
          and route:tierwise_rejected:rate5m * 300 >= 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests to {{ $labels.route }} are rejected as
            invalid or over budget
          action: Run `tierwise status` for the upstream's message, and tell the client's owner.

      - alert: TierwiseRequestsFailing
        expr: |
          route:tierwise_failed:rate5m
          / (route:tierwise_failed:rate5m + sum by (route) (route_tier:tierwise_requests:rate5m)) > 0.05
          and route:tierwise_failed:rate5m * 300 >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests to {{ $labels.route }} fail
          action: Run `tierwise check`, and look at the provider's status, your key and your quota.
          upstream_error: *request_error

      - alert: TierwiseUpstreamErrors
        expr: |
          sum by (model) (model_result:tierwise_upstream_calls:rate5m{result="failed"})
          / sum by (model) (model_result:tierwise_upstream_calls:rate5m{result=~"ok|failed"}) > 0.05
          and sum by (model) (model_result:tierwise_upstream_calls:rate5m{result="failed"}) * 300 >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the calls to {{ $labels.model }} fail
          action: Run `tierwise check`, and look at the provider's status and your quota.

      # Other deployments hide this from clients. When all are down, the model's own alerts fire.
      - alert: TierwiseDeploymentDown
        expr: |
          max by (model, deployment) (avg_over_time(tierwise_deployment_circuit_open[5m])) > 0.5
          unless on (model) avg_over_time(tierwise_circuit_open[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The circuit of deployment {{ $labels.deployment }} of {{ $labels.model }} is open
          action: Run `tierwise check`, and look at that deployment's key, quota and region.

      - alert: TierwiseFallbackServing
        expr: |
          sum by (route, model) (rate(tierwise_fallbacks_total[5m]))
          / on (route) group_left sum by (route) (route_tier:tierwise_requests:rate5m) > 0.05
          and sum by (route, model) (rate(tierwise_fallbacks_total[5m])) * 300 >= 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The fallback {{ $labels.model }} answers {{ $value | humanizePercentage }} of the
            requests to {{ $labels.route }}
          action: Run `tierwise check` on the last tier, and look at its provider's status.

      - alert: TierwiseShedding
        expr: sum(rate(tierwise_refused_total{status="503"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replicas are refusing requests with 503
          action: Add replicas, or raise limits.in_flight if they have CPU and memory to spare.

      - alert: TierwiseRecordsDropped
        expr: sum by (kind) (increase(tierwise_dropped_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Records were dropped while the database was away ({{ $labels.kind }})
          action: Restore the database. `tierwise status` counts the rows that the figures now lack.

      - alert: TierwiseConfigRefused
        expr: min(tierwise_config_loaded) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica has refused the changed configuration
          action: >-
            Run `tierwise check` and fix the file. The old one still serves, but a restart would
            fail.

      - alert: TierwiseWebhookFailing
        expr: max by (webhook) (tierwise_webhook_oldest_pending_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: >-
            Webhook {{ $labels.webhook }} has been failing for {{ $value | humanizeDuration }}
          action: >-
            Find webhook_failed in the logs, and fix the receiver or its URL. Events are kept for a
            day.
