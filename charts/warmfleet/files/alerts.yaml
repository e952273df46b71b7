# Prometheus rules for routers scraped as the job "warmfleet". The chart substitutes its own job.
groups:
  - name: warmfleet
    rules:
      # A replica whose cached tokens are unknown is excluded from both rates.
      - record: model:warmfleet_cached_tokens:rate5m
        expr: sum by (namespace, job, model) (rate(warmfleet_cached_tokens_total{job="warmfleet"}[5m]))
      - record: model:warmfleet_prompt_tokens:rate5m
        expr: |
          sum by (namespace, job, model) (
            rate(warmfleet_prompt_tokens_total{job="warmfleet"}[5m])
            and warmfleet_cached_tokens_total{job="warmfleet"}
          )

      # A request that reached no replica has no model, so this is over all models.
      - alert: WarmfleetErrorRateHigh
        expr: |
          sum by (namespace, job) (rate(warmfleet_requests_total{job="warmfleet", outcome=~"engine_error|unavailable"}[5m]))
          / (
            sum by (namespace, job) (rate(warmfleet_requests_total{job="warmfleet", outcome=~"ok|engine_error|unavailable"}[5m]))
            > 0.05
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of valid requests fail"
          runbook: docs/runbook.md#warmfleeterrorratehigh

      - alert: WarmfleetRequestsRejected
        expr: |
          sum by (namespace, job, tenant) (rate(warmfleet_tenant_requests_total{job="warmfleet", outcome="throttled"}[5m]))
          / (sum by (namespace, job, tenant) (rate(warmfleet_tenant_requests_total{job="warmfleet"}[5m])) > 0.05)
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests of {{ $labels.tenant }} get 429"
          runbook: docs/runbook.md#warmfleetrequestsrejected

      # At 99% attainment over 30 days, a burn rate of 14.4 spends 2% of the error budget in an hour.
      - alert: WarmfleetSloBurnRateHigh
        expr: |
          (
            sum by (namespace, job, model) (rate(warmfleet_slo_requests_total{job="warmfleet", result!="met"}[1h]))
            / (sum by (namespace, job, model) (rate(warmfleet_slo_requests_total{job="warmfleet"}[1h])) > 0.05)
            > 14.4 * 0.01
          ) and (
            sum by (namespace, job, model) (rate(warmfleet_slo_requests_total{job="warmfleet", result!="met"}[5m]))
            / sum by (namespace, job, model) (rate(warmfleet_slo_requests_total{job="warmfleet"}[5m]))
            > 14.4 * 0.01
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last hour's requests for {{ $labels.model }} violated their SLO"
          runbook: docs/runbook.md#warmfleetsloburnratehigh

      - alert: WarmfleetRolloutHalted
        expr: max by (namespace, job, fleet) (warmfleet_fleet_rollout_halted{job="warmfleet"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The rollout of {{ $labels.fleet }} is halted
          runbook: docs/runbook.md#warmfleetrollouthalted

      - alert: WarmfleetKvTransfersFailing
        expr: |
          sum by (namespace, job, model, replica) (rate(warmfleet_replica_kv_pulls_total{job="warmfleet", result="failed"}[10m]))
          / (sum by (namespace, job, model, replica) (rate(warmfleet_replica_kv_pulls_total{job="warmfleet"}[10m])) > 0.003)
          > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the KV pulls into {{ $labels.replica }} fail"
          runbook: docs/runbook.md#warmfleetkvtransfersfailing

      - alert: WarmfleetHitRateFell
        expr: |
          (
            model:warmfleet_cached_tokens:rate5m{job="warmfleet"}
            / (model:warmfleet_prompt_tokens:rate5m{job="warmfleet"} > 100)
          ) < (
            sum_over_time(model:warmfleet_cached_tokens:rate5m{job="warmfleet"}[6h] offset 20m)
            / sum_over_time(model:warmfleet_prompt_tokens:rate5m{job="warmfleet"}[6h] offset 20m)
          ) - 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hit rate of {{ $labels.model }} fell to {{ $value | humanizePercentage }}
          runbook: docs/runbook.md#warmfleethitratefell

      - alert: WarmfleetPredictionDrifting
        expr: |
          sum by (namespace, job, model, replica) (rate(warmfleet_mispredicted_tokens_total{job="warmfleet"}[10m]))
          / (
            sum by (namespace, job, model, replica) (rate(warmfleet_checked_prompt_tokens_total{job="warmfleet"}[10m]))
            > 100
          ) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Predictions for {{ $labels.replica }} are off by {{ $value | humanizePercentage }} of prompt tokens
          runbook: docs/runbook.md#warmfleetpredictiondrifting

      - alert: WarmfleetCacheIndexDegraded
        expr: max by (namespace, job, model, replica) (warmfleet_replica_kv_index_degraded{job="warmfleet"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV events or the cache layout of {{ $labels.replica }} cannot be used
          runbook: docs/runbook.md#warmfleetcacheindexdegraded

      - alert: WarmfleetInexactTokenIds
        expr: |
          sum by (namespace, job, model) (rate(warmfleet_hashed_prompts_total{job="warmfleet", token_ids="inexact"}[10m]))
          / (sum by (namespace, job, model) (rate(warmfleet_hashed_prompts_total{job="warmfleet"}[10m])) > 0.1)
          > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the prompts for {{ $labels.model }} have inexact token ids"
          runbook: docs/runbook.md#warmfleetinexacttokenids

      - alert: WarmfleetReplicaDown
        expr: max by (namespace, job, model, replica) (warmfleet_replica_state{job="warmfleet", state="down"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} is down"
          runbook: docs/runbook.md#warmfleetreplicadown

      - alert: WarmfleetServerUnreachable
        expr: max by (namespace, job) (warmfleet_unreachable_servers{job="warmfleet"}) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Endpoints that have never responded: {{ $value }}"
          runbook: docs/runbook.md#warmfleetserverunreachable

      - alert: WarmfleetQueueGrowing
        expr: |
          (sum by (namespace, job, model) (avg_over_time(warmfleet_queued_requests{job="warmfleet"}[5m])) > 10)
          >= 0.9 * sum by (namespace, job, model) (avg_over_time(warmfleet_queued_requests{job="warmfleet"}[5m] offset 5m))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} requests are queued for {{ $labels.model }}, and the queue is not draining"
          runbook: docs/runbook.md#warmfleetqueuegrowing

      - alert: WarmfleetLeastLoadedMode
        expr: max by (namespace, job) (warmfleet_least_loaded_mode{job="warmfleet"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Scheduling is least-loaded, and ignores the prefix cache
          runbook: docs/runbook.md#warmfleetleastloadedmode

      - alert: WarmfleetTelemetryErrors
        expr: sum by (namespace, job, component) (rate(warmfleet_telemetry_errors_total{job="warmfleet"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Telemetry component {{ $labels.component }} is failing
          runbook: docs/runbook.md#warmfleettelemetryerrors

      - alert: WarmfleetConfigRefused
        expr: min by (namespace, job) (warmfleet_config_valid{job="warmfleet"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A router rejected its config, and is using the last valid one
          runbook: docs/runbook.md#warmfleetconfigrefused

      - alert: WarmfleetMetricsAbsent
        expr: absent(warmfleet_config_valid{job="warmfleet"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router is being scraped
          runbook: docs/runbook.md#warmfleetmetricsabsent
