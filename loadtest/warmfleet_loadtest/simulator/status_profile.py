"""An engine profile from the estimates in a running router's `/status`."""

from statistics import median

import msgspec

from warmfleet.api.status import FleetStatus
from warmfleet_loadtest.engine.profile import EngineProfile

_PROFILE_FIELDS = {
    "prefill_seconds_per_token": "prefill_seconds_per_token",
    "prefill_seconds_per_attention_pair": "attention_seconds_per_token_pair",
    "step_seconds": "min_step_seconds",
    "decode_seconds_per_context_token": "decode_seconds_per_context_token",
}


def build_profile_from_status(status: bytes, base: EngineProfile) -> EngineProfile:
    """Return `base` with the median replica's capacities and step times, or raise ValueError."""
    pools = msgspec.json.decode(status.decode("utf-8-sig"), type=FleetStatus).pools
    if len(pools) != 1:
        raise ValueError(f"expected one model in `pools`, and found {len(pools)}")
    replicas = [replica for replica in pools[0].replicas if replica.state != "down"]
    if not replicas:
        raise ValueError("every replica is down")
    values = msgspec.structs.asdict(base)
    values["block_size"] = pools[0].block_size
    values["capacity_tokens"] = int(median(replica.capacity_tokens for replica in replicas))
    if base.state_groups:  # vLLM's capacity excludes the states of requests of `max_model_len`.
        state_tokens = base.state_groups * base.max_state_blocks * pools[0].block_size
        values["capacity_tokens"] += values["capacity_tokens"] * state_tokens // base.max_model_len
    elif host_tokens := int(median(replica.host_capacity_tokens for replica in replicas)):
        values["host_capacity_tokens"] = host_tokens
    for status_field, field in _PROFILE_FIELDS.items():
        if any(status_field not in replica.step_times for replica in replicas):
            raise ValueError(f"`step_times` lacks `{status_field}`")
        values[field] = median(replica.step_times[status_field] for replica in replicas)
    return msgspec.convert(values, EngineProfile)
