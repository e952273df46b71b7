"""`GET /v1/models`: the models that the tenant may use, or the one that the path names."""

from typing import Any
from urllib.parse import unquote

from warmfleet.pipeline.connection import BufferedResponse
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.model_resolution import find_alias, get_allowed_shares
from warmfleet.pipeline.passthrough_keys import check_passthrough_key
from warmfleet.pipeline.scale_from_zero import can_wake
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.errors import ModelNotFoundError
from warmfleet.tenants.registry import Tenant


async def list_models(
    services: PipelineServices, context: RequestContext, data: bytes
) -> BufferedResponse:
    fleet, tenant = services.fleet, context.get_tenant()
    has_replica = any(replica.is_available for replica in fleet.iter_replicas())
    is_key_known = not has_replica and fleet.declared.on_demand and can_wake(fleet, tenant)
    if tenant.passthrough_key is not None and not is_key_known:
        await check_passthrough_key(fleet.iter_replicas(), tenant.passthrough_key)
    if name := unquote(context.path_parameters["model"]):
        if (card := _build_card(services, tenant, name)) is None:
            raise ModelNotFoundError(name)
        return BufferedResponse.from_json(card)
    aliases = [alias for alias in fleet.config.aliases if "*" not in alias]
    names = dict.fromkeys(
        [*fleet.models, *fleet.declared.on_demand, *tenant.settings.tiers, *aliases]
    )
    cards = [card for name in names if (card := _build_card(services, tenant, name))]
    return BufferedResponse.from_json({"object": "list", "data": cards})


def _build_card(services: PipelineServices, tenant: Tenant, name: str) -> dict[str, Any] | None:
    """An alias has the card of its target with the shortest context, which holds on every side."""
    targets = [name]
    if alias := find_alias(services, tenant, name):
        targets = [target for target, share in get_allowed_shares(alias, tenant).items() if share]
    if any(target in tenant.settings.tiers for target in targets):
        return {"id": name, "object": "model", "created": 0, "owned_by": "warmfleet"}
    served, on_demand = services.fleet.models, services.fleet.declared.on_demand
    targets = list(filter(tenant.can_use_model, targets))
    if not (models := [served[each] for each in targets if each in served]):
        cards = (on_demand[each].build_card() for each in targets if each in on_demand)
        return next((card | {"id": name} for card in cards), None)
    return min(models, key=lambda model: model.max_model_len or 0).entry | {"id": name}
