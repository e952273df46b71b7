"""Phase 7: check media URLs, then salt, tokenize, hash blocks, and charge tokens."""

from functools import partial

from msgspec.structs import replace

from warmfleet.config.schema import RateLimitSettings
from warmfleet.fleet.pool import ModelPool
from warmfleet.fleet.served_models import ServedModel
from warmfleet.pipeline import body_limits, request_mutation
from warmfleet.pipeline.attempt import ModelRequest
from warmfleet.pipeline.context import ParsedRequest, PromptTooLongError, RequestContext
from warmfleet.pipeline.services import PipelineServices
from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.prompt import Prompt, TokenSource
from warmfleet.prompts.renderer import MAX_TOKENIZED_BYTES
from warmfleet.prompts.tokenization_plan import TokenizationPlan
from warmfleet.protocol.apis import InferenceApi
from warmfleet.scheduling.types import Priority
from warmfleet.tenants.instructions import InstructionBypassError
from warmfleet.tenants.media_urls import has_media_url
from warmfleet.tenants.registry import Tenant
from warmfleet.tenants.salts import Signer, has_current_revision

_MAX_TOKEN_OVERESTIMATE = 4


async def preprocess(
    services: PipelineServices, context: RequestContext, request: ParsedRequest, model: ServedModel
) -> ModelRequest:
    pool, spec, tenant = model.pool, context.spec, request.tenant
    await services.media_guard.check_urls(tenant, request.body)
    if pool.tokenizer.drops_system_messages and spec.conversation_field:
        _reject_if_instructed(request, model)
    allowed_replicas = model.allowed_replicas
    if request.pinned_replica is not None:
        _check_stored_instructions(request, pool)
        allowed_replicas = frozenset({request.pinned_replica.name})
    if (subset := context.allowed_replicas) is not None:
        allowed_replicas = subset if allowed_replicas is None else subset & allowed_replicas

    body = request.body.copy()
    request.body.clear_decoded_values()
    if body.get("model") not in (model.name, None, ""):
        body.set("model", model.name)
    salt, prompt, common_prefix_tokens = await process_prompt(services.signer, request, model, body)
    hide_usage = (
        request.streamed and spec.has_stream_options and request_mutation.enable_stream_usage(body)
    )
    held_bytes_limit = services.fleet.config.limits.held_bytes
    services.body_memory.reserve_rewritten(context, body.written_bytes, held_bytes_limit)

    slo = pool.slo.resolve_slo(model.name, tenant.name, request.requested_slo)
    if request.path != request.api.path:
        prompt = replace(prompt, source=TokenSource.NONE)
    elif prompt.source is TokenSource.ESTIMATE:
        # A tenant that is over its limit costs the engines nothing.
        await _charge_tokens(services, context, tenant, clamp_to_context(prompt, model))
        if plan := await _plan_tokenization(request, model, body, salt, prompt):
            caller, key = services.signer.derive_caller_id(tenant), tenant.passthrough_key
            prompt = await pool.tokenizer.engine.tokenize(plan, caller, key, slo.ttft_seconds)
            prompt = pool.tokenizer.apply_distrust(tenant.identity, request.api, prompt)

    has_fallback = context.can_escalate or bool(context.fallback_models)
    if has_fallback:
        _check_context_length(context, model, prompt, request_mutation.get_output_limit(spec, body))

    is_batch = "batch" in (tenant.settings.priority, context.headers.get("X-Warmfleet-Priority"))
    context.upstream_request = model_request = ModelRequest(
        spec=spec,
        path=request.path,
        headers=context.headers,
        tenant=tenant,
        arrived_at=context.arrived_at,
        streamed=request.streamed,
        has_fallback=has_fallback,
        hide_usage=hide_usage,
        choice_count=prompt.num_choices * (len(prompt.part_lengths) or 1),
        salt=salt,
        encoder=request.encoder,
        model=model,
        body=body,
        size_bytes=request.size_bytes,
        prompt=clamp_to_context(prompt, model),
        common_prefix_tokens=common_prefix_tokens,
        priority=Priority.BATCH if is_batch else Priority.INTERACTIVE,
        slo=slo,
        allowed_replicas=allowed_replicas,
    )
    await _charge_tokens(services, context, tenant, model_request.prompt)
    return model_request


async def process_prompt(
    signer: Signer, request: ParsedRequest, model: ServedModel, body: RequestBody
) -> tuple[str, Prompt, int]:
    """Salts `body`. Returns the salt, the prompt and the token count of `request.common_prefix`."""
    if request.estimated_prompt is not None:
        return "", request.estimated_prompt, 0
    pool = model.pool
    # The revision keeps blocks that other weights computed from hitting.
    scope = (*request.cache_scope, pool.settings.revision)
    salt = signer.derive_salt(scope, body.get("cache_salt"))
    body.set("cache_salt", salt)
    processor = pool.tokenizer.select_processor(request.tenant.identity, request.api, body)
    root_hash = pool.get_root_hash(model.adapter, salt)

    def tokenize() -> tuple[str, Prompt, int]:
        request_mutation.scope_media_ids(body, partial(signer.derive_media_id, scope))
        prompt = processor.process(request.api, body, root_hash)
        body.clear_decoded_values()
        if not request.common_prefix:
            return salt, prompt, 0
        prefix_body = RequestBody({})
        prefix_body.set("prompt", request.common_prefix.decode(errors="surrogatepass"))
        prefix = processor.process(InferenceApi.COMPLETIONS, prefix_body, root_hash)
        return salt, prompt, prefix.num_tokens

    if request.size_bytes <= body_limits.THREAD_THRESHOLD_BYTES:
        return tokenize()
    body.clear_decoded_values()
    return await body_limits.run_in_thread(tokenize)


def clamp_to_context(prompt: Prompt, model: ServedModel) -> Prompt:
    """A prompt that is certainly too long reserves nothing, so vLLM's 400 comes without a wait."""
    pool, max_model_len = model.pool, model.max_model_len
    if max_model_len is None or len(prompt.block_hashes) * pool.block_size <= max_model_len:
        return prompt
    if (
        prompt.num_exact_blocks * pool.block_size > max_model_len
        or prompt.max_part_tokens > _MAX_TOKEN_OVERESTIMATE * max_model_len
    ):
        return Prompt(1, (), prompt.ring_key, 0, source=TokenSource.NONE)
    block_hashes = prompt.block_hashes[: max_model_len // pool.block_size]
    return replace(prompt, num_tokens=max_model_len, block_hashes=block_hashes)


async def _charge_tokens(
    services: PipelineServices, context: RequestContext, tenant: Tenant, prompt: Prompt
) -> None:
    """Charges a request once. Its usage corrects the count when it ends."""
    limits = tenant.settings.limits
    if limits and limits.tokens_per_minute and context.token_permit is None:
        token_limit = RateLimitSettings(tokens_per_minute=limits.tokens_per_minute)
        context.token_permit = await services.rate_limiter.acquire(
            tenant.name, token_limit, prompt.num_tokens
        )


async def _plan_tokenization(
    request: ParsedRequest, model: ServedModel, body: RequestBody, salt: str, estimate: Prompt
) -> TokenizationPlan | None:
    """None if no engine is to be asked for the token ids."""
    pool = model.pool

    def build_plan() -> TokenizationPlan | None:
        root_hash = pool.get_root_hash(model.adapter, salt)
        try:
            # The engine would fetch each URL twice, which fails a request with a single-use URL.
            if not pool.settings.render_media_urls and has_media_url(body):
                return None
            return pool.tokenizer.plan_tokenization(
                request.tenant.identity, request.api, body, root_hash, estimate
            )
        finally:
            body.clear_decoded_values()

    is_too_long = clamp_to_context(estimate, model).source is TokenSource.NONE
    if is_too_long or request.size_bytes > MAX_TOKENIZED_BYTES:
        return None
    if request.size_bytes <= body_limits.THREAD_THRESHOLD_BYTES:
        return build_plan()
    return await body_limits.run_in_thread(build_plan)


def _check_context_length(
    context: RequestContext, model: ServedModel, prompt: Prompt, output_limit: int | None
) -> None:
    num_tokens, limit = prompt.max_part_tokens + (output_limit or 1), model.max_model_len
    if limit is None or num_tokens <= limit:
        return
    fallback_limits = (other.max_model_len or 0 for other in context.fallback_models)
    if context.can_escalate or max(fallback_limits) > limit:
        raise PromptTooLongError(400, f"{num_tokens} tokens exceed max_model_len {limit}.")


def _reject_if_instructed(request: ParsedRequest, model: ServedModel) -> None:
    policy = request.tenant.policy
    if policy and (policy.common_instructions or policy.tenant_instructions):
        raise InstructionBypassError(
            f"`{model.name}`, whose chat template ignores system messages. "
            "Start vLLM with a `--chat-template` that renders them"
        )


def _check_stored_instructions(request: ParsedRequest, pool: ModelPool) -> None:
    """For gpt-oss, vLLM continues a stored Response under its original instructions."""
    is_harmony = "gpt-oss" in f"{pool.card.root} {pool.model}".lower()
    previous_id = request.body.get("previous_response_id")
    if is_harmony and not has_current_revision(request.tenant, previous_id):
        raise InstructionBypassError(
            "a `previous_response_id` from before they changed, on this model"
        )
