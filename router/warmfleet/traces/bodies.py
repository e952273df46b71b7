"""Validates a request body of any inference API, and normalizes its prompt."""

from dataclasses import dataclass

from warmfleet.prompts.body import RequestBody
from warmfleet.prompts.chat import ChatRequest
from warmfleet.prompts.conversation import normalize_messages
from warmfleet.prompts.renderer import PromptRenderer
from warmfleet.protocol.apis import APIS_BY_PATH, InferenceApi
from warmfleet.traces.request_schemas import validate_request

_RENDERER = PromptRenderer(None)


@dataclass(frozen=True, slots=True)
class FileRequest:
    number: int
    """Of the JSON value that it comes from, starting at 1."""
    location: str
    """The line number, and the request or turn number if that line has several."""
    api: InferenceApi
    body: RequestBody
    model: str
    salt: str | None
    chat: ChatRequest
    """Each message's content is one string. A plain prompt is one message, of the role `prompt`."""
    token_ids: list[int] | None = None
    """For a prompt that was sent as ids."""

    def locate_message(self, index: int) -> str:
        role = self.chat.messages[index]["role"]
        name = role if role == "prompt" else f"message {index + 1} ({repr(role)[1:-1]})"
        return f"{self.location}, {name}"


def unwrap_request(entry: RequestBody) -> tuple[InferenceApi, RequestBody]:
    """`entry` is a request body, or a line of an OpenAI batch file."""
    if "body" not in entry.fields:
        return _infer_api(entry), entry
    if (url := entry.get("url")) not in list(APIS_BY_PATH):
        raise ValueError(f"`url` is not one of {', '.join(APIS_BY_PATH)}.")
    return APIS_BY_PATH[url], RequestBody.parse(bytes(entry.fields["body"]))


def _infer_api(body: RequestBody) -> InferenceApi:
    fields = body.fields
    if "messages" in fields:
        is_anthropic = "system" in fields or b'"input_schema"' in bytes(fields.get("tools", b""))
        return InferenceApi.MESSAGES if is_anthropic else InferenceApi.CHAT
    if "prompt" in fields:
        return InferenceApi.COMPLETIONS
    if "input" in fields:
        value = body.get("input")
        is_batch = isinstance(value, list) and not any(isinstance(item, dict) for item in value)
        return InferenceApi.EMBEDDINGS if is_batch else InferenceApi.RESPONSES
    raise ValueError("the request has no `messages`, `prompt` or `input`.")


def build_request(number: int, location: str, api: InferenceApi, body: RequestBody) -> FileRequest:
    validate_request(api, body)
    token_ids = None
    if chat := _RENDERER.convert_to_chat(api, body):
        chat.messages = normalize_messages(chat, as_parts=False)
    else:
        prompt = _RENDERER.render(api, body).prompt
        text, token_ids = (prompt, None) if isinstance(prompt, str) else ("", prompt)
        if not all(isinstance(token, int) for token in token_ids or ()):
            raise ValueError("the prompt mixes token ids with other values.")
        chat = ChatRequest([{"role": "prompt", "content": text}], None, {})
    if not chat.messages:
        raise ValueError("`messages` has no content.")
    model, salt = str(body.get("model")), body.get("cache_salt")
    return FileRequest(number, location, api, body, model, salt, chat, token_ids)
