"""Holds a request for a fleet that is scaled to zero, until a replica serves its model."""

import asyncio
import hmac
import os
from time import monotonic

from warmfleet.config.schema import ModelSettings
from warmfleet.fleet.declared_models import DeclaredModel
from warmfleet.fleet.fleet import Fleet
from warmfleet.pipeline.context import RequestContext
from warmfleet.protocol.errors import LocalReplyError, UnavailableError
from warmfleet.tenants.registry import Tenant

_RETRY_AFTER_SECONDS = 5


class ScaledToZeroError(Exception):
    """The handler calls `wait_for_replica`, then runs the phases again."""

    def __init__(self, model: DeclaredModel) -> None:
        super().__init__(model.name)
        self.model = model


def can_wake(fleet: Fleet, tenant: Tenant) -> bool:
    """Without tenants vLLM checks keys, and at zero replicas only the router's own is known."""
    key, engine_key = tenant.passthrough_key, fleet.client.engine_key
    if key is None or not engine_key:
        return True
    return hmac.compare_digest(os.fsencode(key), os.fsencode(engine_key))


def record_request(fleet: Fleet, tenant: Tenant, name: str) -> None:
    """Starts each fleet of `name` that is at zero replicas, and keeps the others running."""
    if name in fleet.declared.on_demand and can_wake(fleet, tenant):
        fleet.declared.record_request(name)


def raise_if_scaled_to_zero(fleet: Fleet, tenant: Tenant, name: str) -> None:
    if fleet.declared.is_waiting_for_replica(name):
        if not can_wake(fleet, tenant):
            raise UnavailableError("No replica of this model is up to check the API key.")
        raise ScaledToZeroError(fleet.declared.on_demand[name])


async def wait_for_replica(fleet: Fleet, context: RequestContext, model: DeclaredModel) -> None:
    timeout_seconds = (fleet.config.models.get(model.base) or ModelSettings()).max_queue_seconds
    try:
        async with asyncio.timeout(context.arrived_at + timeout_seconds - monotonic()):
            await fleet.declared.wait_for_replica(model.name)
    except TimeoutError:
        cause = "It is starting from zero replicas."
        if model.is_adapter and not fleet.declared.is_waiting_for_replica(model.base):
            cause = "No replica has loaded this adapter: see the fleet's AdaptersLoaded condition."
        message = (
            f"No replica of `{model.name}` became ready within max_queue_seconds "
            f"({timeout_seconds:g}). {cause}"
        )
        raise LocalReplyError(503, message, retry_after=_RETRY_AFTER_SECONDS) from None
