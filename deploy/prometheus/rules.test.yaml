# promtool test rules deploy/prometheus/rules.test.yaml
rule_files: [recording.yml, alerts.yml]
evaluation_interval: 1m
group_eval_order:
  - tierwise-routes
  - tierwise-replicas
  - tierwise-quality
  - tierwise-money
  - tierwise-operations

tests:
  - name: a breach pages once, outlasts the loss of every replica, and ends on recovery
    interval: 1m
    input_series:
      - {series: 'tierwise_breach{route="auto", instance="a"}', values: 0 1 1 stale _x85 1 0}
      - {series: 'tierwise_breach{route="auto", instance="b"}', values: 0 1 stale}
      - {series: 'tierwise_tolerance_ratio{route="auto"}', values: 1 1 1 stale _x85 1 1}
    alert_rule_test:
      - {alertname: TierwiseBreach, eval_time: 0m}
      - alertname: TierwiseBreach
        eval_time: 1m
        exp_alerts: &breach
          - exp_labels: {route: auto, severity: critical}
            exp_annotations:
              summary: Route auto has an open quality incident
              action: >-
                Run `tierwise status` for the evidence, and read the disagreements in /ui. Look for
                a changed model, prompt or kind of traffic.
      - {alertname: TierwiseBreach, eval_time: 88m, exp_alerts: *breach}
      - {alertname: TierwiseBreach, eval_time: 89m, exp_alerts: *breach}
      - {alertname: TierwiseBreach, eval_time: 90m}

  - name: a workload's breach is one alert, through a database outage and after it
    interval: 1m
    input_series:
      - {series: 'tierwise_breach{route="auto"}', values: 0 1 1 stale _ 1 1 0 stale}
      - {series: 'tierwise_workload_breach{route="auto", workload="w-1"}', values: 0 1 1 stale _ 1 0 0 stale}
      - {series: 'tierwise_workload_breach{route="auto", workload="w-2"}', values: 0 0 stale _ _ 1 1 0 stale}
      - {series: 'tierwise_tolerance_ratio{route="auto"}', values: 1 1 stale _ _ 1 1 1 stale}
    alert_rule_test:
      - {alertname: TierwiseBreach, eval_time: 0m}
      - alertname: TierwiseBreach
        eval_time: 1m
        exp_alerts:
          - &first_workload
            exp_labels: {route: auto, workload: w-1, severity: critical}
            exp_annotations:
              summary: Route auto has an open quality incident in workload w-1
              action: &breach_action >-
                Run `tierwise status` for the evidence, and read the disagreements in /ui. Look for
                a changed model, prompt or kind of traffic.
      - {alertname: TierwiseBreach, eval_time: 2m, exp_alerts: [*first_workload]}
      - {alertname: TierwiseBreach, eval_time: 4m, exp_alerts: [*first_workload]}
      - alertname: TierwiseBreach
        eval_time: 5m
        exp_alerts:
          - *first_workload
          - &second_workload
            exp_labels: {route: auto, workload: w-2, severity: critical}
            exp_annotations:
              summary: Route auto has an open quality incident in workload w-2
              action: *breach_action
      - {alertname: TierwiseBreach, eval_time: 6m, exp_alerts: [*second_workload]}
      - {alertname: TierwiseBreach, eval_time: 7m}
      - {alertname: TierwiseBreach, eval_time: 9m}

  - name: a workload's drop in acceptance is one alert
    interval: 1m
    input_series:
      - {series: 'tierwise_acceptance_dropped_timestamp_seconds{route="auto"}', values: 0 60x3}
      - {series: 'tierwise_workload_acceptance_dropped_timestamp_seconds{route="auto", workload="w-1"}', values: 0 60x3}
      - {series: 'tierwise_workload_acceptance_dropped_timestamp_seconds{route="auto", workload="w-2"}', values: 0x4}
    promql_expr_test:
      - expr: count by (route, workload) (ALERTS{alertname="TierwiseAcceptanceDropped"})
        eval_time: 3m
        exp_samples: [{labels: '{route="auto", workload="w-1"}', value: 1}]

  - name: one failed deployment and a busy fallback are warnings
    interval: 1m
    input_series:
      - {series: 'tierwise_deployment_circuit_open{model="pooled", deployment="east"}', values: 1x15}
      - {series: 'tierwise_deployment_circuit_open{model="pooled", deployment="west"}', values: 0x15}
      - {series: 'tierwise_circuit_open{model="pooled"}', values: 0x15}
      - {series: 'tierwise_deployment_circuit_open{model="single", deployment="only"}', values: 1x15}
      - {series: 'tierwise_circuit_open{model="single"}', values: 1x15}
      - {series: 'tierwise_fallbacks_total{route="degraded", model="backup"}', values: 0+50x15}
      - {series: 'tierwise_requests_total{route="degraded", tier="backup"}', values: 0+50x15}
      - {series: 'tierwise_fallbacks_total{route="fine", model="backup"}', values: 0+2x15}
      - {series: 'tierwise_requests_total{route="fine", tier="large"}', values: 0+100x15}
      - {series: 'up{job="tierwise"}', values: 1x15}
    promql_expr_test:
      - expr: count by (alertname, route, model, deployment) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TierwiseDeploymentDown", model="pooled", deployment="east"}', value: 1}
          - {labels: '{alertname="TierwiseFallbackServing", route="degraded", model="backup"}', value: 1}

  - name: a route that is removed stops paging
    interval: 1m
    input_series:
      - {series: 'tierwise_breach{route="auto"}', values: 1 1 stale}
      - {series: 'tierwise_tolerance_ratio{route="other"}', values: 1x5}
    alert_rule_test:
      - {alertname: TierwiseBreach, eval_time: 1m, exp_alerts: *breach}
      - {alertname: TierwiseBreach, eval_time: 2m}

  - name: a total is not multiplied by replicas, and does not step back when one goes
    interval: 1m
    input_series:
      - {series: 'tierwise_cost_usd_total{route="auto", purpose="audit", instance="a"}', values: 9 10 11}
      - {series: 'tierwise_cost_usd_total{route="auto", purpose="audit", instance="b"}', values: 9 12 stale}
      - {series: 'tierwise_top_tier_only_usd_total{route="auto", instance="a"}', values: 20x2}
    promql_expr_test:
      - expr: route:tierwise_net_saving_usd:max + 0
        eval_time: 2m
        exp_samples: [{labels: '{route="auto"}', value: 8}]

  - name: quality and budgets
    interval: 1m
    input_series:
      - {series: 'tierwise_route_state{route="dark", state="blind"}', values: 1 1 stale}
      - {series: 'tierwise_route_state{route="fine", state="blind"}', values: 0x10}
      - {series: 'tierwise_audit_oldest_pending_seconds{route="slow"}', values: 0+60x10}
      - {series: 'tierwise_audit_oldest_pending_seconds{route="fine"}', values: 30x10}
      - {series: 'tierwise_audit_spent_today_usd{route="eager"}', values: 9.5x1250}
      - {series: 'tierwise_audit_budget_usd{route="eager"}', values: 10x1250}
      - {series: 'tierwise_audit_spent_today_usd{route="fine"}', values: 5x10}
      - {series: 'tierwise_audit_budget_usd{route="fine"}', values: 10x10}
      - {series: 'tierwise_key_spent_usd{key="eager"}', values: 95x10}
      - {series: 'tierwise_key_budget_usd{key="eager"}', values: 100x10}
      - {series: 'tierwise_key_spent_usd{key="fine", instance="a"}', values: 50x10}
      - {series: 'tierwise_key_spent_usd{key="fine", instance="b"}', values: 50x10}
      - {series: 'tierwise_key_budget_usd{key="fine"}', values: 100x10}
      - {series: 'up{job="tierwise"}', values: 1x1250}
    promql_expr_test:
      - expr: &firing count by (alertname, route, key, model) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TierwiseBlind", route="dark"}', value: 1}
          - {labels: '{alertname="TierwiseAuditBacklog", route="slow"}', value: 1}
          - {labels: '{alertname="TierwiseAuditBudget", route="eager"}', value: 1}
          - {labels: '{alertname="TierwiseKeyBudget", key="eager"}', value: 1}
    alert_rule_test:
      - {alertname: TierwiseAuditBudget, eval_time: 20h5m}

  - name: a loss is news only where the route should be saving
    interval: 1m
    input_series:
      - {series: 'tierwise_top_tier_only_usd_total{route="losing"}', values: 0+10x60}
      - {series: 'tierwise_cost_usd_total{route="losing", purpose="serving"}', values: 0+8x60}
      - {series: 'tierwise_cost_usd_total{route="losing", purpose="audit"}', values: 0+3x60}
      - {series: 'tierwise_route_state{route="losing", state="ok"}', values: 1x60}
      - {series: 'tierwise_top_tier_only_usd_total{route="repaying"}', values: 0+10x60}
      - {series: 'tierwise_cost_usd_total{route="repaying", purpose="audit"}', values: 900+5x60}
      - {series: 'tierwise_top_tier_only_usd_total{route="learnt"}', values: 0+10x60}
      - {series: 'tierwise_cost_usd_total{route="learnt", purpose="audit"}', values: 0+11x60}
      - {series: 'tierwise_route_state{route="learnt", state="learning"}', values: 1x10 0x49}
      - {series: 'tierwise_top_tier_only_usd_total{route="observing"}', values: 0+10x60}
      - {series: 'tierwise_cost_usd_total{route="observing", purpose="audit"}', values: 0+11x60}
      - {series: 'tierwise_observed_cheap_ratio{route="observing"}', values: 0.5x60}
      - {series: 'up{job="tierwise"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples: [{labels: '{alertname="TierwiseNegativeSavings", route="losing"}', value: 1}]

  - name: a downward revision of the baseline cost is applied at once, and is not a loss
    interval: 1m
    input_series:
      - {series: 'tierwise_top_tier_only_usd_total{route="revised", instance="a"}', values: 9000+10x89 8000+10x90}
      - {series: 'tierwise_top_tier_only_usd_total{route="revised", instance="b"}', values: 9000+10x88 stale}
      - {series: 'tierwise_cost_usd_total{route="revised", purpose="serving"}', values: 0+5x180}
      - {series: 'tierwise_top_tier_only_usd_total{route="losing"}', values: 9000+10x89 8000+10x90}
      - {series: 'tierwise_cost_usd_total{route="losing", purpose="serving"}', values: 0+11x180}
      - {series: 'up{job="tierwise"}', values: 1x180}
    promql_expr_test:
      - expr: route:tierwise_net_saving_usd:max{route="revised"} + 0
        eval_time: 90m
        exp_samples: [{labels: '{route="revised"}', value: 7550}]
      - expr: delta(route:tierwise_net_saving_usd:max{route="revised"}[6h]) < bool 0
        eval_time: 180m
        exp_samples: [{labels: '{route="revised"}', value: 1}]
      - expr: *firing
        eval_time: 180m
        exp_samples: [{labels: '{alertname="TierwiseNegativeSavings", route="losing"}', value: 1}]

  - name: a drop in acceptance is a warning for 6 hours
    interval: 1m
    input_series:
      - {series: 'tierwise_acceptance_dropped_timestamp_seconds{route="auto"}', values: 0x9 600x9 0x400}
    alert_rule_test:
      - {alertname: TierwiseAcceptanceDropped, eval_time: 9m}
      - alertname: TierwiseAcceptanceDropped
        eval_time: 6h9m
        exp_alerts:
          - exp_labels: {route: auto, severity: warning}
            exp_annotations:
              summary: Route auto accepts fewer drafts than before, so it saves less
              action: >-
                Run `tierwise status` for the event. Look for harder traffic, a changed prompt or a
                changed cheap model.
      - {alertname: TierwiseAcceptanceDropped, eval_time: 6h10m}

  - name: failure alerts give the rate and the upstream's message, once for all replicas
    interval: 1m
    input_series:
      - {series: 'tierwise_route_failing{route="auto", instance="a"}', values: 1x9 0}
      - {series: 'tierwise_route_failing{route="auto", instance="b"}', values: 1x9 0}
      - {series: 'tierwise_request_failure_ratio{route="auto", instance="a"}', values: 0.9x10}
      - {series: 'tierwise_request_failure_ratio{route="auto", instance="b"}', values: 0.9x10}
      - {series: 'tierwise_upstream_error_info{route="auto", model="large", purpose="request", code="401", message="Incorrect API key"}', values: 1x10}
      - {series: 'tierwise_model_failing{route="learner", model="small", purpose="shadow_draft"}', values: 1x10}
      - {series: 'tierwise_model_failure_ratio{route="learner", model="small", purpose="shadow_draft"}', values: 1x10}
      - {series: 'tierwise_upstream_error_info{route="learner", model="small", purpose="shadow_draft", code="404", message="No such model"}', values: 1x10}
      - {series: 'tierwise_model_failing{route="learner", model="large", purpose="judge"}', values: 0x10}
      - {series: 'tierwise_model_failure_ratio{route="learner", model="large", purpose="judge"}', values: 0.02x10}
    alert_rule_test:
      - alertname: TierwiseRouteFailing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {route: auto, severity: critical}
            exp_annotations:
              summary: 90% of the latest requests to auto failed
              action: Run `tierwise check`, and look at the provider's status, your key and your quota.
              upstream_error: "large, 401: Incorrect API key"
      - {alertname: TierwiseRouteFailing, eval_time: 10m}
      - alertname: TierwiseModelFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {route: learner, model: small, purpose: shadow_draft, severity: warning}
            exp_annotations:
              summary: 100% of the latest shadow_draft calls to small on learner failed
              action: Run `tierwise check`, and fix the model's name, key or settings.
              upstream_error: "small, 404: No such model"

  - name: a client's invalid requests are a warning, not a page
    interval: 1m
    input_series:
      - {series: 'tierwise_unanswered_total{route="auto", ending="failed"}', values: 0+10x15}
      - {series: 'tierwise_rejected_total{route="auto"}', values: 0+10x15}
      - {series: 'tierwise_requests_total{route="auto", tier="large"}', values: 0+1x15}
      - {series: 'up{job="tierwise"}', values: 1x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="TierwiseRequestsRejected", route="auto"}', value: 1}]

  - name: errors are a share over all replicas, and one stray failure is none
    interval: 1m
    input_series:
      - {series: 'tierwise_upstream_calls_total{model="flaky", result="failed", instance="a"}', values: 0+10x15}
      - {series: 'tierwise_upstream_calls_total{model="flaky", result="ok", instance="b"}', values: 0+90x15}
      - {series: 'tierwise_upstream_calls_total{model="fine", result="failed", instance="a"}', values: 0+10x15}
      - {series: 'tierwise_upstream_calls_total{model="fine", result="ok", instance="b"}', values: 0+900x15}
      - {series: 'tierwise_upstream_calls_total{model="fine", result="rejected"}', values: 0+900x15}
      - {series: 'tierwise_upstream_calls_total{model="quiet", result="failed"}', values: 0+0.2x15}
      - {series: 'tierwise_unanswered_total{route="failing", ending="failed"}', values: 0+10x15}
      - {series: 'tierwise_requests_total{route="failing", tier="large"}', values: 0x15}
      - {series: 'tierwise_unanswered_total{route="fine", ending="failed"}', values: 0+2x15}
      - {series: 'tierwise_unanswered_total{route="fine", ending="cancelled"}', values: 0+90x15}
      - {series: 'tierwise_requests_total{route="fine", tier="large"}', values: 0+100x15}
      - {series: 'up{job="tierwise"}', values: 1x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TierwiseUpstreamErrors", model="flaky"}', value: 1}
          - {labels: '{alertname="TierwiseRequestsFailing", route="failing"}', value: 1}

  - name: a healthy installation is silent until things break, at minute 15
    interval: 1m
    input_series:
      - {series: 'up{job="tierwise", instance="a"}', values: 1x30 stale}
      - {series: 'up{job="tierwise", instance="b"}', values: 1x14 0x15 stale}
      - {series: 'tierwise_database_up{instance="a"}', values: 1x14 0x15}
      - {series: 'tierwise_database_up{instance="c"}', values: 1x30}
      - {series: tierwise_redis_down, values: 0x14 1x15}
      - {series: tierwise_config_loaded, values: 1x14 0x15}
      - {series: 'tierwise_refused_total{status="503"}', values: 0x14 1+1x15}
      - {series: 'tierwise_refused_total{status="401"}', values: 0+9x30}
      - {series: 'tierwise_dropped_total{kind="row"}', values: 0x14 1+1x15}
      - {series: 'tierwise_webhook_oldest_pending_seconds{webhook="chat"}', values: 0x14 0+60x15}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 14m}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TierwiseReplicaDown"}', value: 1}
          - {labels: '{alertname="TierwiseDatabaseDown"}', value: 1}
          - {labels: '{alertname="TierwiseRedisDown"}', value: 1}
          - {labels: '{alertname="TierwiseConfigRefused"}', value: 1}
          - {labels: '{alertname="TierwiseShedding"}', value: 1}
          - {labels: '{alertname="TierwiseRecordsDropped"}', value: 1}
          - {labels: '{alertname="TierwiseWebhookFailing"}', value: 1}
      - expr: count(ALERTS{alertname="TierwiseDown", alertstate="firing"})
        eval_time: 34m
        exp_samples: [{labels: "{}", value: 1}]
