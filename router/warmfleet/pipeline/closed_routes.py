"""vLLM's routes that the router does not serve, and the reason that a caller is given."""

_PATHS_BY_REASON = {
    "vLLM does not apply `cache_salt` on it, so tenants would share a prefix cache": """
        /v2/embed /cohere/v2/chat /v1/realtime
    """,
    "it selects an API from the body's fields, which would bypass a tenant's instructions": """
        /invocations
    """,
    "vLLM builds its prompts, which would bypass a tenant's instructions": """
        /v1/decisions /v1/systemone
    """,
    "it is a step of vLLM's token API, which would bypass a tenant's salt or instructions": """
        /inference/v1/generate /inference/v1/render_fingerprint
        /v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render
        /v1/chat/completions/derender /v1/completions/derender /cohere/v2/chat/render
    """,
    "it describes one replica, and the router's admin port describes the fleet": """
        /metrics /load /ready /readyz /health_generate /kv_event_sources /server_info
        /tokenizer_info /docs /docs/oauth2-redirect /redoc /openapi.json /static
    """,
    "it is an admin route, which only the replica's operator may call": """
        /v1/load_lora_adapter /v1/unload_lora_adapter /abort_requests /inference/v1/abort_requests
        /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /collective_rpc
        /sleep /wake_up /is_sleeping /release_kv_cache_memory /pause /resume /is_paused
        /start_profile /stop_profile /scale_elastic_ep /is_scaling_elastic_ep
        /checkpoint/prepare /checkpoint/restore /checkpoint/status
        /fault_tolerance/apply /fault_tolerance/status
        /v1/fault_tolerance/apply /v1/fault_tolerance/status
        /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update
        /start_draft_weight_update /update_weights /finish_weight_update /update_weight_version
        /weight_info /weight_checker /get_world_size
    """,
}

CLOSED_ROUTES = {
    path: reason for reason, paths in _PATHS_BY_REASON.items() for path in paths.split()
}
