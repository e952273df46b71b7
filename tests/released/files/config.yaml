# Sets every config key of release 0.1.0.
tenants:
  acme:
    api_keys: [sk-acme]
    cache_scope: tenant
    salt_version: 3
    models: [simulated, sql]
    weight: 2
    priority: interactive
    limits: {requests_per_minute: 10000, tokens_per_minute: 10000000, concurrent_requests: 100}
    instructions: Answer in English.
    tools: {allow: [search], deny: [shell]}
    on_change: cancel
    allow_raw_completions: true
  cached:
    api_keys: [{env: CACHED_TENANT_KEY}]
    on_change: finish
    response_cache: {ttl_seconds: 300, share: 2}
  semantic:
    api_keys: [sk-semantic]
    response_cache:
      ttl_seconds: 300
      similar: {threshold: 0.9, eligible: marked, shadow: false}
  cascade:
    api_keys: [sk-cascade]
    tiers:
      auto: {small: sql, large: simulated}
      classified:
        small: sql
        large: simulated
        classifier: {model: simulated, easy_label: easy, confidence: 0.9}
  grouped:
    api_keys: [{file: grouped-key}]
    sharing_group: partners
    priority: batch
    response_cache:
      ttl_seconds: 300
      similar: {threshold: 0.9, eligible: all, shadow: true}
  per-user:
    api_keys: [{sha256: 97fcf1afae8bb22e5d93a1c197875f09f5342c52c2bfa8af24a4ebcc380490ff}]
    cache_scope: user
common_instructions: Be brief.
models:
  simulated:
    tokenizer: tokenizer
    chat_template: tokenizer/chat_template.jinja
    revision: v1
    prices: {input: 1, cached_input: 0.1, output: 4, lookup: 0.01}
embedder: {model: simulated, on_fleet: true, timeout_seconds: 30}
kv_events:
  unused-replica: {port: 5557, replay_port: 5657}
limits:
  body_bytes: 1000000
  held_bytes: 100000000
  connections: 1000
  queue_bytes: 50000000
  tenant_queue_bytes: 20000000
  answer_bytes: 10000000
debug_headers: true
