"""The APIs that carry a prompt. vLLM applies `cache_salt` on each of them."""

from enum import Enum

from warmfleet.protocol.chat import ChatSpec
from warmfleet.protocol.completions import CompletionsSpec
from warmfleet.protocol.embeddings import EmbeddingsSpec
from warmfleet.protocol.messages import MessagesSpec
from warmfleet.protocol.responses import ResponsesSpec
from warmfleet.protocol.spec import ApiSpec


class InferenceApi(Enum):
    CHAT = ChatSpec()
    COMPLETIONS = CompletionsSpec()
    RESPONSES = ResponsesSpec()
    MESSAGES = MessagesSpec()
    EMBEDDINGS = EmbeddingsSpec()

    def __init__(self, spec: ApiSpec) -> None:
        self.spec = spec
        self.path = spec.path


APIS_BY_PATH = {api.path: api for api in InferenceApi}
