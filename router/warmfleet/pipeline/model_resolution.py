"""Resolves a request's `model`, through any alias, to the pools that serve it or to a cascade."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from warmfleet.config.aliases import Alias
from warmfleet.config.schema import ModelCascade
from warmfleet.fleet.fleet import Fleet
from warmfleet.fleet.served_models import ServedModel
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.conversation_key import get_conversation_key, hash_to_unit_interval
from warmfleet.pipeline.request_mutation import get_affinity_key
from warmfleet.pipeline.scale_from_zero import raise_if_scaled_to_zero, record_request
from warmfleet.pipeline.services import PipelineServices
from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.errors import LocalReplyError, ModelNotFoundError, UnavailableError
from warmfleet.tenants.registry import Tenant
from warmfleet.tenants.salts import is_response_of_model


def resolve_model(
    services: PipelineServices, context: RequestContext, body: RequestBody
) -> Sequence[ServedModel] | ModelCascade:
    """Sets `context.alias_side` first, so that a failure counts for that side."""
    fleet, tenant = services.fleet, context.get_tenant()
    name = requested_name = body.get("model")
    if name and (alias := find_alias(services, tenant, name)):
        name = _select_side(context, body, alias)
        context.alias_side = alias.name, name
    if cascade := tenant.settings.tiers.get(name):
        for each in (cascade.small, cascade.large):
            record_request(fleet, tenant, each)
        raise_if_scaled_to_zero(fleet, tenant, cascade.large)
        return cascade
    if not (fleet.models or fleet.declared.on_demand):
        raise UnavailableError("No replica is up yet.")
    if not name:
        name = _get_base_model(fleet)
    if tenant.can_use_model(name):
        record_request(fleet, tenant, name)
        raise_if_scaled_to_zero(fleet, tenant, name)
        if models := fleet.rank_models(name, partial(get_affinity_key, context.spec, body)):
            return models
        if name in fleet.pools or name in fleet.declared.names:
            raise UnavailableError("No replica of this model is up.")
    if context.alias_side:
        message = f"`{requested_name[:200]}` is an alias of `{name}`, which no replica serves."
        raise LocalReplyError(404, message, param="model")
    raise ModelNotFoundError(name)


def find_alias(services: PipelineServices, tenant: Tenant, name: str) -> Alias | None:
    """The tenant's cascades override aliases."""
    fleet, registry = services.fleet, services.config.registry
    if registry is None or name in tenant.settings.tiers:
        return None
    is_served = name in fleet.models or name in fleet.pools or name in fleet.config.models
    is_served = is_served or name in fleet.declared.names
    return registry.aliases.find_alias(name, is_served=is_served)


def get_allowed_shares(alias: Alias, tenant: Tenant) -> dict[str, float]:
    """A tenant's `models` list applies to the targets."""
    return {
        name: share
        for name, share in alias.shares.items()
        if name in tenant.settings.tiers or tenant.can_use_model(name)
    }


def pick_weighted(shares: Mapping[str, float], key: int) -> str:
    """Weighted rendezvous hashing: raising one share moves conversations only to that target."""
    return max(shares, key=lambda name: -shares[name] / math.log(hash_to_unit_interval(key, name)))


def _select_side(context: RequestContext, body: RequestBody, alias: Alias) -> str:
    tenant = context.get_tenant()
    shares = get_allowed_shares(alias, tenant)
    previous_id = body.get("previous_response_id") if context.spec.stores_responses else None
    if isinstance(previous_id, str):
        for name in shares:
            cascade = tenant.settings.tiers.get(name)
            models = (cascade.small, cascade.large) if cascade else (name,)
            if any(is_response_of_model(previous_id, model) for model in models):
                return name
    if not any(shares.values()):
        raise ModelNotFoundError(body.get("model"))
    if len(shares) == 1:
        return next(iter(shares))
    return pick_weighted(shares, get_conversation_key(context, body))


def _get_base_model(fleet: Fleet) -> str:
    """vLLM uses its base model for a request that names none."""
    names = {pool.model for pool in fleet.pools.values() if pool.replicas}
    name, *other_names = names | {model.base for model in fleet.declared.on_demand.values()}
    if other_names:
        raise LocalReplyError(400, "`model` is required: several are served.", param="model")
    return name
