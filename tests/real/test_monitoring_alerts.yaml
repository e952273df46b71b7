# For `promtool test rules`. Each alert is tested both inactive and firing.
rule_files: [../../charts/warmfleet/files/alerts.yaml]
tests:
  - name: the hit rate falls from 80% to 40%, beside an idle model and one that stops reporting
    interval: 1m
    input_series:
      - series: warmfleet_prompt_tokens_total{job="warmfleet", model="m", replica="a"}
        values: 0+60000x90
      - series: warmfleet_cached_tokens_total{job="warmfleet", model="m", replica="a"}
        values: 0+48000x60 2904000+24000x29
      - series: warmfleet_prompt_tokens_total{job="warmfleet", model="idle", replica="b"}
        values: 0+60000x60 3600060+60x29
      - series: warmfleet_cached_tokens_total{job="warmfleet", model="idle", replica="b"}
        values: 0+48000x60 2880000+0x29
      - series: warmfleet_prompt_tokens_total{job="warmfleet", model="unknown", replica="c"}
        values: 0+60000x90
      - series: warmfleet_cached_tokens_total{job="warmfleet", model="unknown", replica="c"}
        values: 0+48000x90
      - series: warmfleet_prompt_tokens_total{job="warmfleet", model="unknown", replica="d"}
        values: 0+0x60 60000+60000x29
    alert_rule_test:
      - {alertname: WarmfleetHitRateFell, eval_time: 65m, exp_alerts: []}
      - alertname: WarmfleetHitRateFell
        eval_time: 80m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: m, severity: warning}
            exp_annotations:
              summary: The hit rate of m fell to 40%
              runbook: docs/runbook.md#warmfleethitratefell

  - name: token ids are inexact for 25% of one model's prompts, 10% of another's, and an idle model's
    interval: 1m
    input_series:
      - series: warmfleet_hashed_prompts_total{job="warmfleet", model="m", replica="a", token_ids="engine"}
        values: 0+90x30
      - series: warmfleet_hashed_prompts_total{job="warmfleet", model="m", replica="a", token_ids="inexact"}
        values: 0+30x30
      - series: warmfleet_hashed_prompts_total{job="warmfleet", model="n", replica="b", token_ids="local"}
        values: 0+90x30
      - series: warmfleet_hashed_prompts_total{job="warmfleet", model="n", replica="b", token_ids="inexact"}
        values: 0+10x30
      - series: warmfleet_hashed_prompts_total{job="warmfleet", model="idle", replica="c", token_ids="inexact"}
        values: 0+1x30
    alert_rule_test:
      - {alertname: WarmfleetInexactTokenIds, eval_time: 10m, exp_alerts: []}
      - alertname: WarmfleetInexactTokenIds
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: m, severity: warning}
            exp_annotations:
              summary: 25% of the prompts for m have inexact token ids
              runbook: docs/runbook.md#warmfleetinexacttokenids

  - name: predictions are off by 30% on one replica and by 5% on another
    interval: 1m
    input_series:
      - series: warmfleet_checked_prompt_tokens_total{job="warmfleet", model="m", replica="a"}
        values: 0+60000x30
      - series: warmfleet_mispredicted_tokens_total{job="warmfleet", model="m", replica="a"}
        values: 0+18000x30
      - series: warmfleet_checked_prompt_tokens_total{job="warmfleet", model="m", replica="b"}
        values: 0+60000x30
      - series: warmfleet_mispredicted_tokens_total{job="warmfleet", model="m", replica="b"}
        values: 0+3000x30
    alert_rule_test:
      - {alertname: WarmfleetPredictionDrifting, eval_time: 10m, exp_alerts: []}
      - alertname: WarmfleetPredictionDrifting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: m, replica: a, severity: warning}
            exp_annotations:
              summary: Predictions for a are off by 30% of prompt tokens
              runbook: docs/runbook.md#warmfleetpredictiondrifting

  - name: a replica flaps and then stays down, and two routers see it
    interval: 1m
    input_series:
      - series: warmfleet_replica_state{job="warmfleet", instance="1", model="m", replica="a", state="down"}
        values: 0 1 1 0 0 1+0x10
      - series: warmfleet_replica_state{job="warmfleet", instance="2", model="m", replica="a", state="down"}
        values: 0 1 1 0 0 1+0x10
      - series: warmfleet_replica_state{job="warmfleet", instance="1", model="m", replica="b", state="serving"}
        values: 1+0x15
    alert_rule_test:
      - {alertname: WarmfleetReplicaDown, eval_time: 8m, exp_alerts: []}
      - alertname: WarmfleetReplicaDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: m, replica: a, severity: warning}
            exp_annotations:
              summary: a is down
              runbook: docs/runbook.md#warmfleetreplicadown

  - name: an endpoint is unreachable for longer than a model takes to load
    interval: 1m
    input_series:
      - series: warmfleet_unreachable_servers{job="warmfleet"}
        values: 2+0x30
    alert_rule_test:
      - {alertname: WarmfleetServerUnreachable, eval_time: 15m, exp_alerts: []}
      - alertname: WarmfleetServerUnreachable
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: warmfleet, severity: warning}
            exp_annotations:
              summary: "Endpoints that have never responded: 2"
              runbook: docs/runbook.md#warmfleetserverunreachable

  - name: one queue grows to a plateau, one takes a burst, and one drains
    interval: 1m
    input_series:
      - series: warmfleet_queued_requests{job="warmfleet", model="full"}
        values: 0+10x5 50+0x25
      - series: warmfleet_queued_requests{job="warmfleet", model="burst"}
        values: 0+0x10 500 300 0+0x18
      - series: warmfleet_queued_requests{job="warmfleet", model="draining"}
        values: 600-20x30
    alert_rule_test:
      - {alertname: WarmfleetQueueGrowing, eval_time: 8m, exp_alerts: []}
      - alertname: WarmfleetQueueGrowing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: full, severity: warning}
            exp_annotations:
              summary: 50 requests are queued for full, and the queue is not draining
              runbook: docs/runbook.md#warmfleetqueuegrowing

  - name: one replica's events are unusable for a minute, and another's continuously
    interval: 1m
    input_series:
      - series: warmfleet_replica_kv_index_degraded{job="warmfleet", model="m", replica="a"}
        values: 0 1 0+0x20
      - series: warmfleet_replica_kv_index_degraded{job="warmfleet", model="m", replica="b"}
        values: 0 1+0x20
    alert_rule_test:
      - {alertname: WarmfleetCacheIndexDegraded, eval_time: 5m, exp_alerts: []}
      - alertname: WarmfleetCacheIndexDegraded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: m, replica: b, severity: warning}
            exp_annotations:
              summary: The KV events or the cache layout of b cannot be used
              runbook: docs/runbook.md#warmfleetcacheindexdegraded

  - name: least-loaded mode stays on
    interval: 1m
    input_series:
      - series: warmfleet_least_loaded_mode{job="warmfleet"}
        values: 0+0x5 1+0x40
    alert_rule_test:
      - {alertname: WarmfleetLeastLoadedMode, eval_time: 30m, exp_alerts: []}
      - alertname: WarmfleetLeastLoadedMode
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: warmfleet, severity: warning}
            exp_annotations:
              summary: Scheduling is least-loaded, and ignores the prefix cache
              runbook: docs/runbook.md#warmfleetleastloadedmode

  - name: one telemetry component fails once, and another fails continuously
    interval: 1m
    input_series:
      - series: warmfleet_telemetry_errors_total{job="warmfleet", component="metrics"}
        values: 0+0x5 1+0x20
      - series: warmfleet_telemetry_errors_total{job="warmfleet", component="request_log"}
        values: 0+4x25
    alert_rule_test:
      - {alertname: WarmfleetTelemetryErrors, eval_time: 8m, exp_alerts: []}
      - alertname: WarmfleetTelemetryErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: warmfleet, component: request_log, severity: warning}
            exp_annotations:
              summary: Telemetry component request_log is failing
              runbook: docs/runbook.md#warmfleettelemetryerrors

  - name: a router rejects its config, and later stops
    interval: 1m
    input_series:
      - series: warmfleet_config_valid{job="warmfleet"}
        values: 1+0x5 0+0x5 stale
    alert_rule_test:
      - {alertname: WarmfleetConfigRefused, eval_time: 7m, exp_alerts: []}
      - alertname: WarmfleetConfigRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: warmfleet, severity: critical}
            exp_annotations:
              summary: A router rejected its config, and is using the last valid one
              runbook: docs/runbook.md#warmfleetconfigrefused
      - {alertname: WarmfleetMetricsAbsent, eval_time: 14m, exp_alerts: []}
      - alertname: WarmfleetMetricsAbsent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: warmfleet, severity: critical}
            exp_annotations:
              summary: No router is being scraped
              runbook: docs/runbook.md#warmfleetmetricsabsent

  - name: 10% of valid requests fail from minute 20, beside many 401s
    interval: 1m
    input_series:
      - series: warmfleet_requests_total{job="warmfleet", model="m", replica="a", outcome="ok"}
        values: 0+90x40
      - series: warmfleet_requests_total{job="warmfleet", model="m", replica="a", outcome="engine_error"}
        values: 0+1x20 24+4x19
      - series: warmfleet_requests_total{job="warmfleet", outcome="unavailable"}
        values: 0+0x20 6+6x19
      - series: warmfleet_requests_total{job="warmfleet", outcome="unauthorized"}
        values: 0+9000x40
    alert_rule_test:
      - {alertname: WarmfleetErrorRateHigh, eval_time: 20m, exp_alerts: []}
      - alertname: WarmfleetErrorRateHigh
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: warmfleet, severity: critical}
            exp_annotations:
              summary: 10% of valid requests fail
              runbook: docs/runbook.md#warmfleeterrorratehigh

  - name: one tenant has 25% of its requests rejected, another 5%, and an idle one all
    interval: 1m
    input_series:
      - series: warmfleet_tenant_requests_total{job="warmfleet", tenant="a", outcome="ok"}
        values: 0+90x30
      - series: warmfleet_tenant_requests_total{job="warmfleet", tenant="a", outcome="throttled"}
        values: 0+30x30
      - series: warmfleet_tenant_requests_total{job="warmfleet", tenant="b", outcome="ok"}
        values: 0+95x30
      - series: warmfleet_tenant_requests_total{job="warmfleet", tenant="b", outcome="throttled"}
        values: 0+5x30
      - series: warmfleet_tenant_requests_total{job="warmfleet", tenant="idle", outcome="throttled"}
        values: 0+1x30
    alert_rule_test:
      - {alertname: WarmfleetRequestsRejected, eval_time: 10m, exp_alerts: []}
      - alertname: WarmfleetRequestsRejected
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: warmfleet, tenant: a, severity: warning}
            exp_annotations:
              summary: 25% of the requests of a get 429
              runbook: docs/runbook.md#warmfleetrequestsrejected

  - name: 25% of one model's requests violate the SLO until minute 70, and another has a 3-minute spike
    interval: 1m
    input_series:
      - series: warmfleet_slo_requests_total{job="warmfleet", model="m", tenant="a", result="met"}
        values: 0+90x80
      - series: warmfleet_slo_requests_total{job="warmfleet", model="m", tenant="a", result="ttft"}
        values: 0+30x70 2100+0x9
      - series: warmfleet_slo_requests_total{job="warmfleet", model="n", tenant="a", result="met"}
        values: 0+90x80
      - series: warmfleet_slo_requests_total{job="warmfleet", model="n", tenant="a", result="tpot"}
        values: 0+0x60 90+90x2 270+0x16
    alert_rule_test:
      - {alertname: WarmfleetSloBurnRateHigh, eval_time: 78m, exp_alerts: []}
      - alertname: WarmfleetSloBurnRateHigh
        eval_time: 65m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: m, severity: critical}
            exp_annotations:
              summary: 25% of the last hour's requests for m violated their SLO
              runbook: docs/runbook.md#warmfleetsloburnratehigh

  - name: one fleet's rollout halts for 15 minutes
    interval: 1m
    input_series:
      - series: warmfleet_fleet_rollout_halted{job="warmfleet", fleet="chat"}
        values: 0x4 1x15 0x10
      - series: warmfleet_fleet_rollout_halted{job="warmfleet", fleet="embed"}
        values: 0x30
    alert_rule_test:
      - {alertname: WarmfleetRolloutHalted, eval_time: 10m, exp_alerts: []}
      - {alertname: WarmfleetRolloutHalted, eval_time: 25m, exp_alerts: []}
      - alertname: WarmfleetRolloutHalted
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: warmfleet, fleet: chat, severity: warning}
            exp_annotations:
              summary: The rollout of chat is halted
              runbook: docs/runbook.md#warmfleetrollouthalted

  - name: half of the pulls into one replica fail, 5% into another, and one pull into an idle one
    interval: 1m
    input_series:
      - series: warmfleet_replica_kv_pulls_total{job="warmfleet", model="m", replica="a", result="ok"}
        values: 0+3x30
      - series: warmfleet_replica_kv_pulls_total{job="warmfleet", model="m", replica="a", result="failed"}
        values: 0+3x30
      - series: warmfleet_replica_kv_pulls_total{job="warmfleet", model="m", replica="b", result="ok"}
        values: 0+19x30
      - series: warmfleet_replica_kv_pulls_total{job="warmfleet", model="m", replica="b", result="failed"}
        values: 0+1x30
      - series: warmfleet_replica_kv_pulls_total{job="warmfleet", model="m", replica="idle", result="ok"}
        values: 0x30
      - series: warmfleet_replica_kv_pulls_total{job="warmfleet", model="m", replica="idle", result="failed"}
        values: 0x11 1x19
    alert_rule_test:
      - {alertname: WarmfleetKvTransfersFailing, eval_time: 10m, exp_alerts: []}
      - alertname: WarmfleetKvTransfersFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: warmfleet, model: m, replica: a, severity: warning}
            exp_annotations:
              summary: 50% of the KV pulls into a fail
              runbook: docs/runbook.md#warmfleetkvtransfersfailing
