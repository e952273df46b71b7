"""The config file's schema. docs/config.md and the chart's JSON schema are generated from it."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from warmfleet.config.aliases import AliasTable
from warmfleet.config.prices import Prices

MIB = 1024 * 1024
MAX_SLO_SECONDS = 86_400
_OFF_IF_ABSENT = Meta(description="Off if absent.")

type Name = Annotated[str, Meta(min_length=1)]
type PortNumber = Annotated[int, Meta(gt=0, lt=65536)]
type Count = Annotated[int, Meta(gt=0)]
type SloSeconds = Annotated[float, Meta(gt=0, le=MAX_SLO_SECONDS)]
type AliasTarget = Name | dict[Name, Annotated[float, Meta(ge=0, le=1e9)]]
type Origin = Annotated[str, Meta(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+)$")]
type HostPattern = Annotated[
    str, Meta(pattern=r"^(\*|(\*\.)?[A-Za-z0-9_.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)$")
]


class _ConfigSection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class KeySource(_ConfigSection, frozen=True):
    """An API key that is not inline. Set exactly one field."""

    sha256: Annotated[
        Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")] | None,
        Meta(description="The key's SHA-256 digest, in hex."),
    ] = None
    env: Annotated[Name | None, Meta(description="An environment variable with the key.")] = None
    file: Annotated[Name | None, Meta(description="A file with the key.")] = None

    def __post_init__(self) -> None:
        if (self.sha256, self.env, self.file).count(None) != 2:
            raise ValueError("Expected exactly one of `sha256`, `env` and `file`")


class RateLimitSettings(_ConfigSection, frozen=True):
    """A request over any of these limits gets 429 with `Retry-After`."""

    requests_per_minute: Annotated[Count | None, Meta(description="Requests admitted.")] = None
    tokens_per_minute: Annotated[Count | None, Meta(description="Prompt and output tokens.")] = None
    concurrent_requests: Annotated[Count | None, Meta(description="Queued or running.")] = None


class SloSettings(_ConfigSection, frozen=True):
    """A latency SLO. An absent field is inherited: tenant, model, flag, then the default."""

    ttft_seconds: Annotated[
        SloSeconds | None, Meta(description="Time to first token, including the queue time.")
    ] = None
    tpot_seconds: Annotated[
        SloSeconds | None, Meta(description="A response's mean time per output token.")
    ] = None


UNSET_SLO = SloSettings()


class ToolRules(_ConfigSection, frozen=True):
    """Which tool calls may reach the tenant's clients."""

    allow: Annotated[frozenset[Name] | None, Meta(description="If set, only these.")] = None
    deny: Annotated[frozenset[Name], Meta(description="Overrides `allow`.")] = frozenset()

    def allows_tool(self, tool: str) -> bool:
        return tool not in self.deny and (self.allow is None or tool in self.allow)


class SemanticCacheSettings(_ConfigSection, frozen=True):
    """The semantic cache, which serves the cached response of a paraphrased query."""

    threshold: Annotated[
        float, Meta(gt=0, le=1, description="The minimum score, from `warmfleet calibrate`.")
    ]
    eligible: Annotated[
        Literal["marked", "all"],
        Meta(description="`marked`: only requests with `X-Warmfleet-Similar: allow`."),
    ] = "marked"
    shadow: Annotated[bool, Meta(description="Log hits without serving them.")] = False


class EmbedderSettings(_ConfigSection, frozen=True):
    """The semantic cache's embedding model. A `threshold` is valid for one model only."""

    model: Annotated[Name, Meta(description="An ONNX model's hub name or path, or a served name.")]
    on_fleet: Annotated[bool, Meta(description="Call the replicas that serve `model`.")] = False
    timeout_seconds: Annotated[
        float, Meta(gt=0, le=60, description="A slower lookup counts as a cache miss.")
    ] = 0.25


class ResponseCacheSettings(_ConfigSection, frozen=True):
    """The response cache, which serves a repeated request without calling an engine."""

    ttl_seconds: Annotated[
        float, Meta(gt=0, le=31_536_000, description="The lifetime of an entry.")
    ]
    share: Annotated[
        float, Meta(gt=0, le=1e6, description="The tenant's weight in `limits.answer_bytes`.")
    ] = 1.0
    similar: Annotated[SemanticCacheSettings | None, _OFF_IF_ABSENT] = None


class ClassifierSettings(_ConfigSection, frozen=True):
    """A classification model on the fleet, which replaces the keyword rules."""

    model: Annotated[Name, Meta(description="Its served name.")]
    easy_label: Annotated[Name, Meta(description="The label that selects the small model.")]
    confidence: Annotated[
        float, Meta(gt=0, le=1, description="The minimum probability of `easy_label`.")
    ] = 0.8


class ModelCascade(_ConfigSection, frozen=True):
    """A model cascade: an alias that selects a small or a large model for each request."""

    small: Annotated[Name, Meta(description="The model for simple queries.")]
    large: Annotated[Name, Meta(description="The model for other queries and for escalations.")]
    classifier: Annotated[ClassifierSettings | None, _OFF_IF_ABSENT] = None


class TenantSettings(_ConfigSection, frozen=True):
    """One tenant."""

    api_keys: Annotated[tuple[Name | KeySource, ...], Meta(description="`[]` disables the tenant.")]
    cache_scope: Annotated[
        Literal["tenant", "user"],
        Meta(description="`user` isolates the caches of its end users from each other."),
    ] = "tenant"
    sharing_group: Annotated[
        Name | None, Meta(description="Tenants in the same group share a prefix cache.")
    ] = None
    salt_version: Annotated[
        int, Meta(description="Change it to invalidate the tenant's cached prefixes and responses.")
    ] = 0
    models: Annotated[
        frozenset[Name] | None,
        Meta(description="If set, the only models that it can request. `tiers` may use others."),
    ] = None
    weight: Annotated[
        float, Meta(gt=0, le=1e6, description="Its share of engine time under overload.")
    ] = 1.0
    priority: Annotated[
        Literal["interactive", "batch"], Meta(description="Batch work waits for interactive work.")
    ] = "interactive"
    slo: Annotated[SloSettings | None, Meta(description="Overrides the model's SLO.")] = None
    limits: Annotated[RateLimitSettings | None, Meta(description="Its rate limits.")] = None
    instructions: Annotated[str, Meta(description="Added to each of its system prompts.")] = ""
    tools: Annotated[ToolRules | None, Meta(description="Its tool rules.")] = None
    on_change: Annotated[
        Literal["finish", "cancel"],
        Meta(description="What happens to running requests when instructions or tools change."),
    ] = "finish"
    allow_raw_completions: Annotated[
        bool, Meta(description="Allow `/v1/completions`, which cannot carry instructions.")
    ] = False
    response_cache: Annotated[ResponseCacheSettings | None, _OFF_IF_ABSENT] = None
    tiers: Annotated[dict[Name, ModelCascade], Meta(description="Model cascades, by alias.")] = {}

    def __post_init__(self) -> None:
        if self.sharing_group and self.cache_scope == "user":
            raise ValueError("Expected `sharing_group` or `cache_scope: user`, not both")


class ModelSettings(_ConfigSection, frozen=True):
    """One served model."""

    tokenizer: Annotated[
        Name | None, Meta(description="A directory or hub name that overrides vLLM's model path.")
    ] = None
    chat_template: Annotated[
        Name | None, Meta(description="The file passed to vLLM's `--chat-template`.")
    ] = None
    revision: Annotated[
        str, Meta(description="Change it with the weights, to invalidate caches.")
    ] = ""
    prices: Annotated[Prices | None, Meta(description="For the cost metrics.")] = None
    slo: Annotated[
        SloSettings | None, Meta(description="Overrides `--slo-ttft` and `--slo-tpot`.")
    ] = None
    max_queue_seconds: Annotated[
        float,
        Meta(ge=0, le=86_400, description="A request that has queued this long is dispatched."),
    ] = 55.0
    render_media_urls: Annotated[
        bool,
        Meta(description="Exact block hashes for media URLs. The engine fetches each URL twice."),
    ] = False


class KVEventPorts(_ConfigSection, frozen=True):
    """A replica's KV event ports, for when its `/kv_event_sources` is not reachable."""

    port: Annotated[PortNumber, Meta(description="The publisher's port.")]
    replay_port: Annotated[PortNumber | None, Meta(description="The replay socket's port.")] = None


class RouterLimits(_ConfigSection, frozen=True):
    """Resource limits, for each worker."""

    body_bytes: Annotated[Count, Meta(description="A larger request gets 413.")] = 32 * MIB
    held_bytes: Annotated[
        Count, Meta(description="All open request bodies. One tenant may use half.")
    ] = 1024 * MIB
    connections: Annotated[Count, Meta(description="Client connections; then 503.")] = 20_000
    queue_bytes: Annotated[
        Count, Meta(description="Request bodies queued for one model; then 429.")
    ] = 512 * MIB
    tenant_queue_bytes: Annotated[Count, Meta(description="The same, for one tenant.")] = 256 * MIB
    answer_bytes: Annotated[Count, Meta(description="The response cache's size.")] = 256 * MIB
    idle_session_bytes: Annotated[
        int,
        Meta(ge=0, description="Recent requests that a model with peer pulls keeps for a drain."),
    ] = 64 * MIB


class CorsSettings(_ConfigSection, frozen=True):
    """Lets web pages on other origins call the router."""

    allowed_origins: Annotated[
        frozenset[Origin], Meta(description="Each is `SCHEME://HOST[:PORT]`, or `*` for any.")
    ]


class BodySamplingSettings(_ConfigSection, frozen=True):
    """Writes request bodies, with their prompt text, to a file for `warmfleet doctor`."""

    path: Annotated[Name, Meta(description="Only the router's user can read the file.")]
    tenants: Annotated[
        frozenset[Name],
        Meta(min_length=1, description="Whose requests to sample. `default` with `passthrough`."),
    ]
    fraction: Annotated[
        float, Meta(gt=0, le=1, description="The fraction of conversations, each taken whole.")
    ] = 1.0
    max_bytes: Annotated[Count, Meta(description="The file never grows past this.")] = 64 * MIB


class RouterConfig(_ConfigSection, frozen=True):
    """The top level of the file."""

    tenants: Annotated[
        Annotated[dict[Name, TenantSettings], Meta(min_length=1)] | Literal["passthrough"],
        Meta(description="By name. With `passthrough`, as with no file, vLLM checks API keys."),
    ]
    common_instructions: Annotated[
        str, Meta(description="Put first in every tenant's system prompt.")
    ] = ""
    models: Annotated[dict[Name, ModelSettings], Meta(description="By served name.")] = {}
    aliases: Annotated[
        dict[Name, AliasTarget],
        Meta(description="Other model names, in which `*` matches any text. A map gives weights."),
    ] = {}
    embedder: Annotated[EmbedderSettings | None, Meta(description="For the semantic cache.")] = None
    kv_events: Annotated[
        dict[Name, KVEventPorts], Meta(description="By replica name, or `*` for all.")
    ] = {}
    limits: Annotated[RouterLimits, Meta(description="Resource limits.")] = RouterLimits()
    allowed_media_hosts: Annotated[
        frozenset[HostPattern] | None,
        Meta(
            description="Non-public hosts that media URLs may name: a host name, an IP address, "
            "`*.suffix`, or `*` to disable the check. With `passthrough`, media URLs are checked "
            "only if this key is set."
        ),
    ] = None
    allow_unsalted_audio: Annotated[
        bool,
        Meta(description="Serve audio on replicas with a prefix cache, which tenants then share."),
    ] = False
    cors: Annotated[CorsSettings | None, _OFF_IF_ABSENT] = None
    body_sampling: Annotated[BodySamplingSettings | None, _OFF_IF_ABSENT] = None
    debug_headers: Annotated[
        bool, Meta(description="Name the replica in the response header `x-warmfleet-replica`.")
    ] = False

    def __post_init__(self) -> None:
        for name, tenant in self.named_tenants.items():
            if tenant.response_cache and tenant.response_cache.similar and not self.embedder:
                raise ValueError(f"tenants.{name}.response_cache.similar: Expected an `embedder`")
        if self.common_instructions and not self.named_tenants:
            raise ValueError("common_instructions: Expected named tenants, not `passthrough`")
        AliasTable(self.aliases)  # Raises ValueError.
        sampled = self.body_sampling.tenants if self.body_sampling else frozenset()
        if unknown := sampled.difference(self.named_tenants or ["default"]):
            raise ValueError(f"body_sampling.tenants: Expected a tenant, got `{min(unknown)}`")

    @property
    def named_tenants(self) -> dict[str, TenantSettings]:
        return self.tenants if isinstance(self.tenants, dict) else {}
