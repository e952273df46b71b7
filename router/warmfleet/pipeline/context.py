"""The state of one client request, which the handler passes from phase to phase."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct, field
from multidict import CIMultiDict

from warmfleet.config.schema import ModelCascade, RouterConfig, SloSettings
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.fleet.served_models import ServedModel
from warmfleet.pipeline.attempt import BodyEncoder, UpstreamAttempt, UpstreamRequest
from warmfleet.pipeline.connection import ClientConnection
from warmfleet.pipeline.cors import add_cors_headers
from warmfleet.pipeline.interrupts import InterruptScope
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.prompt import Prompt
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.errors import LocalReplyError
from warmfleet.protocol.spec import ApiSpec
from warmfleet.response_cache.cache import CachedResponse, ResponseCacheMiss
from warmfleet.response_cache.store import CacheKey
from warmfleet.telemetry.record import LayerLookup
from warmfleet.tenants.rate_limiter import Permit
from warmfleet.tenants.registry import Tenant
from warmfleet.tenants.salts import CacheScope

if TYPE_CHECKING:
    from warmfleet.response_cache.semantic.index import EmbeddedQuery
    from warmfleet.response_cache.semantic.searcher import SemanticSearcher

UNLABELED_ROUTE = "other"
_OPENAI_SPEC = ApiSpec()
_ANTHROPIC_SPEC = InferenceApi.MESSAGES.spec


class PromptTooLongError(LocalReplyError):
    """Raised only if a fallback model has a longer context, or a cascade can escalate."""


class ParsedRequest(Struct, kw_only=True):
    """A request body with its tenant's instructions injected."""

    api: InferenceApi
    path: str
    tenant: Tenant
    """With the policy that was current when the body was parsed."""
    body: RequestBody
    size_bytes: int
    streamed: bool
    requested_slo: SloSettings
    is_cacheable: bool
    cache_scope: CacheScope
    common_prefix: bytes
    """The text before the tenant's own instructions. As a str it could take 4 bytes a character."""
    requested_model: Sequence[ServedModel] | ModelCascade
    """What the body's `model` names: the pools that serve the name, best first, or a cascade."""
    pinned_replica: UpstreamReplica | None
    """The replica that stores `previous_response_id`."""
    encoder: BodyEncoder | None = None
    estimated_prompt: Prompt | None = None
    """For audio, which can be neither salted nor tokenized."""

    def get_model_name(self) -> str:
        """Returns the served name, or a cascade's large model."""
        requested = self.requested_model
        return requested.large if isinstance(requested, ModelCascade) else requested[0].name


@dataclass(slots=True)
class PendingCacheWrite:
    """A response cache miss, which finalization completes."""

    key: CacheKey
    miss: ResponseCacheMiss
    semantic_query: tuple[SemanticSearcher, EmbeddedQuery] | None
    streamed_bytes: bytearray


class RequestContext(Struct, eq=False):
    """Fields are grouped by the phase that sets them."""

    connection: ClientConnection
    request_id: str
    arrived_at: float
    raw_path: str
    """With its query string."""
    headers: Mapping[str, str]
    allowed_replicas: frozenset[str] | None
    """The gateway's endpoint subset. None allows every replica."""
    interrupt_scope: InterruptScope = field(default_factory=InterruptScope)
    # Match route
    spec: ApiSpec = _OPENAI_SPEC
    route_label: str = UNLABELED_ROUTE
    path_parameters: Mapping[str, str] = {}
    is_recorded: bool = True
    """False for health checks and CORS preflights, which would distort the request metrics."""
    # Authenticate
    api_key: str = ""
    tenant: Tenant | None = None
    """Follows config changes, unlike `request.tenant`."""
    filters_tools: bool = False
    # Parse body
    is_receiving_body: bool = False
    held_bytes: int = 0
    request: ParsedRequest | None = None
    alias_side: tuple[str, str] | None = None
    """The alias that `model` matched, and the target that it selected."""
    # Rate limit
    request_permit: Permit | None = None
    # Look up response cache
    lookups: tuple[LayerLookup, ...] = ()
    cache_hit: CachedResponse | None = None
    cache_hit_layer: str | None = None
    has_shadow_hit: bool = False
    pending_cache_write: PendingCacheWrite | None = None
    # Select model
    cascade_decision: str | None = None
    """`small`, or `large: ` and the reason."""
    can_escalate: bool = False
    fallback_models: Sequence[ServedModel] = ()
    """The other pools that serve the selected name."""
    # Preprocess
    upstream_request: UpstreamRequest | None = None
    """The one whose response the client is to receive."""
    token_permit: Permit | None = None
    # Schedule, forward and stream response
    attempts: list[UpstreamAttempt] = []
    """Every engine call, including retries, escalated calls and the router's internal calls."""
    is_streaming: bool = False
    """Response headers have been sent, so no retry is possible."""
    write_count: int = 0
    """The events, or the one whole response, sent to the client."""
    write_count_at_revocation: int | None = None
    error_status: int | None = None
    """Set if a LocalReplyError ended the request."""

    def get_tenant(self) -> Tenant:
        assert self.tenant is not None, "The request has not been authenticated."
        return self.tenant

    def reset_for_restart(self) -> None:
        """Prepares to run the phases again under new instructions. Permits and attempts stay."""
        self.request = self.upstream_request = self.cascade_decision = self.alias_side = None
        self.write_count_at_revocation, self.can_escalate = None, False

    def get_final_attempt(self, request: UpstreamRequest | None) -> UpstreamAttempt | None:
        """Returns the last attempt at `request` that was assigned a replica."""
        for attempt in reversed(self.attempts):
            if attempt.request is request and attempt.replica is not None:
                return attempt
        return None

    @contextmanager
    def measure_lookup(self, layer: str) -> Iterator[None]:
        started_at, failure = monotonic(), None
        try:
            yield
        except Exception as error:
            failure = "slow" if isinstance(error, TimeoutError) else "down"
            raise
        finally:
            self.lookups += (LayerLookup(layer, monotonic() - started_at, failure),)

    def add_response_headers(self, headers: CIMultiDict[str], config: RouterConfig) -> None:
        headers.setdefault("X-Request-Id", self.request_id)
        if self.spec is _ANTHROPIC_SPEC or "Anthropic-Version" in self.headers:
            headers["Request-Id"] = self.request_id
        if config.cors is not None:
            add_cors_headers(config.cors, self.headers, headers)
        if self.request and (policy := self.request.tenant.policy):
            headers["X-Warmfleet-Instructions"] = policy.revision
        if self.cache_hit_layer:
            headers["X-Warmfleet-Answer"] = self.cache_hit_layer
        if self.cascade_decision:
            headers["X-Warmfleet-Tier"] = self.cascade_decision
        attempt = self.get_final_attempt(self.upstream_request) if config.debug_headers else None
        if attempt and attempt.scheduling_result:
            headers["X-Warmfleet-Replica"] = attempt.scheduling_result.replica
