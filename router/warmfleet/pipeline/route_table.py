"""The routes that the router serves. No other path ever reaches a replica.

`closed_routes.py` names the rest of vLLM's routes.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from warmfleet.pipeline.connection import BufferedResponse
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.routes import body_parsers, gate, health, invalidate, models
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.apis import InferenceApi
from warmfleet.protocol.audio import AudioSpec
from warmfleet.protocol.spec import ApiSpec

type LocalHandler = Callable[[PipelineServices, RequestContext, bytes], Awaitable[BufferedResponse]]
type BodyParser = Callable[[RequestContext, bytes], body_parsers.ParsedBody]

_AUDIO_SPEC = AudioSpec()


@dataclass(frozen=True, slots=True)
class _BaseRoute:
    method: str
    path: str
    """A regular expression. Its named groups become `RequestContext.path_parameters`."""


@dataclass(frozen=True, slots=True)
class InferenceRoute(_BaseRoute):
    """Runs every phase."""

    api: InferenceApi


@dataclass(frozen=True, slots=True)
class PassThroughRoute(_BaseRoute):
    """Forwarded with its query string, and never served from the response cache.

    A path with a `response_id` goes, without a body, to the replica that stores that response.
    Any other needs a JSON body: it is rate limited, salted, and scheduled on its `model`.
    """

    api: InferenceApi = InferenceApi.EMBEDDINGS
    """The API whose formats it shares. The default suits any route that generates no text."""
    parse: BodyParser = body_parsers.parse_json
    response_spec: ApiSpec | None = None
    """Set if its responses are not those of `api`."""


@dataclass(frozen=True, slots=True)
class AudioRoute(PassThroughRoute):
    """Its body is a multipart form, which has no field for a salt."""

    parse: BodyParser = body_parsers.parse_audio
    response_spec: ApiSpec | None = _AUDIO_SPEC


@dataclass(frozen=True, slots=True)
class UnscheduledRoute(PassThroughRoute):
    """The engine computes and caches nothing for it, so it goes to any replica, with no salt."""


@dataclass(frozen=True, slots=True)
class LocalRoute(_BaseRoute):
    """Handled by the router, with no scheduling."""

    handler: LocalHandler


@dataclass(frozen=True, slots=True)
class HealthRoute(LocalRoute):
    """Needs no key, and is not recorded."""

    handler: LocalHandler = health.check_health


type Route = InferenceRoute | PassThroughRoute | LocalRoute

_STORED_RESPONSE = r"/v1/responses/(?P<response_id>\w+)"
_SCORING_PATHS = ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")

ROUTES: tuple[Route, ...] = (
    *(InferenceRoute("POST", api.path, api) for api in InferenceApi),
    PassThroughRoute("GET", _STORED_RESPONSE, InferenceApi.RESPONSES),
    PassThroughRoute("POST", _STORED_RESPONSE + "/cancel", InferenceApi.RESPONSES),
    PassThroughRoute(
        "POST",
        "/v1/chat/completions/batch",
        parse=body_parsers.parse_batched_chat,
        response_spec=InferenceApi.CHAT.spec,
    ),
    PassThroughRoute("POST", "/classify"),
    PassThroughRoute("POST", "/pooling", parse=body_parsers.parse_pooling),
    *(PassThroughRoute("POST", path, parse=body_parsers.parse_scoring) for path in _SCORING_PATHS),
    PassThroughRoute("POST", "/generative_scoring", parse=body_parsers.parse_generative_scoring),
    AudioRoute("POST", "/v1/audio/transcriptions"),
    AudioRoute("POST", "/v1/audio/translations"),
    UnscheduledRoute("POST", "/v1/messages/count_tokens", InferenceApi.MESSAGES),
    UnscheduledRoute("POST", "/tokenize"),
    UnscheduledRoute("POST", "/detokenize"),
    UnscheduledRoute("GET", "/version"),
    *(HealthRoute(method, path) for method in ("GET", "HEAD") for path in ("/health", "/ping")),
    HealthRoute("POST", "/ping"),
    LocalRoute("GET", "/v1/models(/(?P<model>.*))?", models.list_models),
    LocalRoute("POST", "/v1/gate", gate.check_tool),
    LocalRoute("POST", "/v1/answers/invalidate", invalidate.invalidate_responses),
)
