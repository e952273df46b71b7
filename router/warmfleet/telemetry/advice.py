"""What to do about each miss cause. It never names a setting that is already on."""

from warmfleet.api.states import ReplicaState
from warmfleet.api.status import FleetStatus
from warmfleet.config.schema import RouterConfig
from warmfleet.telemetry.miss_attribution import MissCause

_OUT_OF_SERVICE = (ReplicaState.DOWN.value, ReplicaState.DRAINING.value)


def build_advice(
    status: FleetStatus, config: RouterConfig | None, was_least_loaded: bool
) -> dict[MissCause, str]:
    capacity = _get_capacity_advice(status, was_least_loaded)
    return {
        MissCause.NEW_TEXT: "Nothing to fix",
        MissCause.EVICTED: capacity or _get_eviction_advice(status),
        MissCause.WARM_ELSEWHERE: capacity or "That replica was busier: add replicas",
        MissCause.REPLICA_GONE: "Find the restart or removal in the replica's history",
        MissCause.PREFIX_CHANGED: "Move variable text last: run warmfleet doctor",
        MissCause.OTHER_SCOPE: _get_scope_advice(config),
        MissCause.PREDICTION_WRONG: _get_prediction_advice(status),
        MissCause.NO_CHECKPOINT: "Save checkpoints more often: --prefix-cache-retention-interval",
    }


def _get_capacity_advice(status: FleetStatus, was_least_loaded: bool) -> str | None:
    """Returns what explains evictions and busy replicas better than a lack of capacity does."""
    if status.least_loaded:
        return "Least-loaded mode ignores the cache: turn it off"
    if was_least_loaded:
        return "Least-loaded mode was on for some of these requests"
    states = (replica.state for pool in status.pools for replica in pool.replicas)
    if status.unreachable or any(state in _OUT_OF_SERVICE for state in states):
        return "Some replicas are not serving: restore them first"
    return None


def _get_eviction_advice(status: FleetStatus) -> str:
    if all(replica.host_capacity_tokens for pool in status.pools for replica in pool.replicas):
        return "Enlarge the host tier, or add replicas"
    return "Add a host tier (kvOffload), KV cache memory or replicas"


def _get_scope_advice(config: RouterConfig | None) -> str:
    tenants = list(config.named_tenants.values()) if config else []
    if not tenants:
        return "If the keys trust each other, configure them as tenants with one sharing_group"
    groups = {tenant.sharing_group for tenant in tenants}
    if any(tenant.cache_scope == "user" for tenant in tenants):
        return "If the users trust each other, replace cache_scope: user with a sharing_group"
    if len(tenants) > 1 and (len(groups) > 1 or None in groups):
        return "If the tenants trust each other, give them the same sharing_group"
    return "Clients send different cache_salt values, or salt_version differs"


def _get_prediction_advice(status: FleetStatus) -> str:
    if not all(pool.exact_tokens for pool in status.pools):
        return "Prompts are hashed as text: let the router reach /tokenize, or set a tokenizer"
    replicas = [replica for pool in status.pools for replica in pool.replicas]
    if any(replica.cache_problem for replica in replicas):
        return "KV events cannot be used: see cache_problem in /status"
    if not all(replica.has_events for replica in replicas):
        return "Enable KV events on every replica"
    return "Evicted after dispatch, or reset: look for clients that bypass the router"
