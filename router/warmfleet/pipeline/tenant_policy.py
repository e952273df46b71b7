"""Applies a tenant's current policy to requests that are already active."""

from warmfleet.pipeline.context import RequestContext
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.tenants.config_watcher import ConfigWatcher
from warmfleet.tenants.registry import Tenant


class InstructionsChangedError(LocalReplyError):
    """The request restarts under the new instructions, unless its stream has started."""

    def __init__(self) -> None:
        super().__init__(409, "The tenant's instructions changed, so this generation was stopped.")


def set_tenant(config: ConfigWatcher, context: RequestContext, tenant: Tenant) -> None:
    context.tenant = tenant
    # With a stale config, the tenant may have tool rules that this router has not seen.
    if tenant.settings.tools or (tenant.policy and config.is_stale):
        context.filters_tools = True


def allows_tool(config: ConfigWatcher, context: RequestContext, name: str) -> bool:
    if context.tenant is None or config.is_stale:
        return False
    rules = context.tenant.settings.tools
    return rules is None or rules.allows_tool(name)


def apply_config_change(config: ConfigWatcher, context: RequestContext) -> None:
    """Interrupts the request if its key is revoked, or its instructions must change at once."""
    if context.tenant is None or config.registry is None:
        return
    tenant, request = config.registry.authenticate(context.api_key), context.request
    if tenant is None or tenant.identity != context.tenant.identity:
        _interrupt_request(context, LocalReplyError(401, "The API key was revoked."))
        return
    set_tenant(config, context, tenant)
    is_outdated = request and context.spec.is_generative and request.tenant.policy != tenant.policy
    if is_outdated and tenant.settings.on_change == "cancel":
        _interrupt_request(context, InstructionsChangedError())


def _interrupt_request(context: RequestContext, error: LocalReplyError) -> None:
    context.interrupt_scope.interrupt(error)
    context.write_count_at_revocation = context.write_count
