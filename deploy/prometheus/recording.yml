groups:
  # Every replica reads these from the database, so one value stands for all.
  - name: tierwise-routes
    rules:
      # While no replica reads the database, which `tierwise_tolerance_ratio` shows, these three keep
      # their last value. A route that has left the configuration does not.
      - record: route:tierwise_breach:max
        expr: |
          max by (route) (tierwise_breach)
          or (last_over_time(route:tierwise_breach:max[1h]) unless on () tierwise_tolerance_ratio)
      # One series is 1 for each open incident. A whole-route incident has no `workload` label.
      - record: route_workload:tierwise_breach:max
        expr: |
          max by (route, workload) (tierwise_workload_breach)
          or max by (route) (tierwise_breach unless on (route) tierwise_workload_breach == 1)
          or max by (route) (tierwise_breach) * 0
          or (
            last_over_time(route_workload:tierwise_breach:max[1h])
            unless on () tierwise_tolerance_ratio
          )
      - record: route_state:tierwise_route_state:max
        expr: |
          max by (route, state) (tierwise_route_state)
          or (
            last_over_time(route_state:tierwise_route_state:max[1h])
            unless on () tierwise_tolerance_ratio
          )

      # Without the window, a total would step back when the replica scraped last goes away.
      - record: route_verdict:tierwise_audits:max
        expr: max by (route, verdict) (max_over_time(tierwise_audits_total[5m]))
      - record: route_purpose:tierwise_cost_usd:max
        expr: max by (route, purpose) (max_over_time(tierwise_cost_usd_total[5m]))
      - record: route_model:tierwise_model_cost_usd:max
        expr: |
          sum by (route, model) (
            max by (route, model, purpose) (max_over_time(tierwise_model_cost_usd_total[5m]))
          )
      # Audits can revise the baseline cost downward, so take the `delta` of these two, never
      # their `rate`. The fallback lasts as long as the totals above do.
      - record: route:tierwise_top_tier_only_usd:max
        expr: |
          max by (route) (tierwise_top_tier_only_usd_total)
          or max by (route) (last_over_time(tierwise_top_tier_only_usd_total[5m]))
      - record: route:tierwise_net_saving_usd:max
        expr: |
          route:tierwise_top_tier_only_usd:max
          - sum by (route) (route_purpose:tierwise_cost_usd:max)

  # Each replica counts its own, so these are summed.
  - name: tierwise-replicas
    rules:
      - record: route_tier:tierwise_requests:rate5m
        expr: sum by (route, tier) (rate(tierwise_requests_total[5m]))
      - record: route:tierwise_rejected:rate5m
        expr: sum by (route) (rate(tierwise_rejected_total[5m]))
      # Requests that failed through the client's own fault are excluded.
      - record: route:tierwise_failed:rate5m
        expr: |
          sum by (route) (rate(tierwise_unanswered_total{ending="failed"}[5m]))
          - route:tierwise_rejected:rate5m
          or sum by (route) (rate(tierwise_unanswered_total{ending="failed"}[5m]))
      - record: model_result:tierwise_upstream_calls:rate5m
        expr: sum by (model, result) (rate(tierwise_upstream_calls_total[5m]))
