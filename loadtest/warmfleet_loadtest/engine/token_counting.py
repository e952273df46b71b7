"""The Messages API's token counting route, which coding agents call between their turns."""

from aiohttp import web

from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.engine.config import EngineConfig
from warmfleet_loadtest.engine.inference import build_json_response
from warmfleet_loadtest.engine.text_model import load_text_model


def build_token_counting_route(config: EngineConfig) -> web.RouteDef:
    text_model = load_text_model(config.tokenizer)

    async def count_tokens(request: web.Request) -> web.Response:
        body = RequestBody.parse(await request.read())
        count = len(text_model.tokenize_prompts(InferenceApi.MESSAGES, body)[0])
        return build_json_response(
            {"input_tokens": count, "context_management": {"original_input_tokens": count}}
        )

    return web.post(f"{InferenceApi.MESSAGES.path}/count_tokens", count_tokens)
