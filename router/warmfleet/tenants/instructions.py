"""Injects a tenant's instructions into the system prompt, and rejects ways to bypass them.

The order is: common instructions, the client's system text, the tenant's instructions. All go in
the first system message, because many chat templates ignore later ones.
"""

from itertools import takewhile
from typing import Any

from warmfleet.prompts.body import RequestBody, is_truthy
from warmfleet.prompts.conversation import BILLING_HEADER
from warmfleet.protocol.apis import InferenceApi
from warmfleet.tenants.registry import Tenant

MAX_BATCH_CONVERSATIONS = 1024
"""vLLM's default limit. It also bounds how much the instructions can enlarge a body."""

_SEPARATOR = "\n\n"
_BYPASS_FIELDS = (
    "chat_template",
    "truncate_prompt_tokens",
    "previous_input_messages",
    "prompt_embeds",
    "prompt_token_ids",
)
_TRUNCATING_KWARGS = ("truncation", "max_length", "tokenize")

type Content = str | list[Any]


class InstructionBypassError(ValueError):
    """The request could run without the tenant's current instructions."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"This tenant has instructions or tool rules, so it cannot use {feature}.")


def apply_instructions(api: InferenceApi, body: RequestBody, tenant: Tenant) -> str:
    """Rewrites `body`. Returns the text that precedes the tenant's instructions."""
    policy, spec = tenant.policy, api.spec
    if policy is None or not spec.is_generative:
        return ""
    if tenant.settings.on_change == "cancel" and is_truthy(body.get("background")):
        raise InstructionBypassError("`background`, which `on_change: cancel` could not stop")
    if spec.conversation_field is None:
        if not tenant.settings.allow_raw_completions:
            raise InstructionBypassError("raw completions, unless it has `allow_raw_completions`")
        return ""
    if not (policy.common_instructions or policy.tenant_instructions):
        return ""
    _reject_bypass_fields(body)

    prefix: list[Content] = [policy.common_instructions]
    messages = body.get(spec.conversation_field)
    first_role = _get_role(messages[0]) if isinstance(messages, list) and messages else None
    if spec.system_field and not (
        # A continued Response keeps all messages but `system` ones, and must drop old instructions.
        spec.stores_responses
        and first_role == "system"
        and not (body.get(spec.system_field) or body.get("previous_response_id"))
    ):
        prefix.append(_validate_content(body.get(spec.system_field), spec.system_field))
        body.set(spec.system_field, _join_contents([*prefix, policy.tenant_instructions], "text"))
    elif isinstance(messages, list):
        role = "developer" if first_role == "developer" else "system"
        leading = list(takewhile(lambda message: _get_role(message) == role, messages))
        prefix += (_validate_content(message.get("content"), role) for message in leading)
        content = _join_contents([*prefix, policy.tenant_instructions], spec.text_part_type)
        merged = (leading[0] if leading else {"role": role}) | {"content": content}
        body.replace_leading_items(spec.conversation_field, len(leading), merged)
    else:
        raise InstructionBypassError(f"`{spec.conversation_field}` that is not a list")
    return _join_texts(prefix)


def apply_batch_instructions(body: RequestBody, tenant: Tenant) -> None:
    """Rewrites each conversation of a batched chat request."""
    policy = tenant.policy
    if not (policy and (policy.common_instructions or policy.tenant_instructions)):
        return
    _reject_bypass_fields(body)
    conversations = body.get("messages")
    if not isinstance(conversations, list) or len(conversations) > MAX_BATCH_CONVERSATIONS:
        raise InstructionBypassError(
            f"`messages` that is not a list of at most {MAX_BATCH_CONVERSATIONS} conversations"
        )
    rewritten = []
    for messages in conversations:
        chat = RequestBody({})
        chat.set("messages", messages)
        apply_instructions(InferenceApi.CHAT, chat, tenant)
        rewritten.append(chat.get("messages"))
    body.set("messages", rewritten)


def _reject_bypass_fields(body: RequestBody) -> None:
    for name in _BYPASS_FIELDS:
        if body.get(name) is not None:
            raise InstructionBypassError(f"`{name}`")
    if body.get("truncation") not in (None, "disabled"):
        raise InstructionBypassError("`truncation`")
    # Flags such as `enable_thinking` are safe; text can replace the template or its input.
    kwargs = body.get("chat_template_kwargs")
    for name, value in kwargs.items() if isinstance(kwargs, dict) else ():
        is_text = name != "reasoning_effort" and isinstance(value, str | list | dict)
        if is_text or name in _TRUNCATING_KWARGS:
            raise InstructionBypassError(f"`chat_template_kwargs.{name[:80]}`")


def _get_role(message: object) -> object:
    """vLLM dispatches on `type` first, so a tool output is never a message, whatever its `role`."""
    if isinstance(message, dict) and message.get("type") in (None, "message"):
        return message.get("role")
    return None


def _validate_content(content: object, name: str) -> Content:
    if content is None:
        return ""
    if not isinstance(content, str | list):
        raise InstructionBypassError(f"`{name}` content that is neither text nor a list of parts")
    if isinstance(content, str) and content.startswith(BILLING_HEADER):
        # This line differs in every request, and vLLM strips it only when it comes first.
        return content.partition("\n")[2]
    return content


def _join_contents(contents: list[Content], part_type: str) -> Content:
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return _join_texts(contents)
    parts: list[Any] = []
    for content in contents:
        if isinstance(content, list):
            parts += content
        else:
            text = _SEPARATOR + content if parts else content + _SEPARATOR
            parts.append({"type": part_type, "text": text})
    return parts


def _join_texts(contents: list[Content]) -> str:
    texts = (
        part.get("text") if isinstance(part, dict) else part
        for content in contents
        for part in (content if isinstance(content, list) else [content])
    )
    return _SEPARATOR.join(text for text in texts if text and isinstance(text, str))
