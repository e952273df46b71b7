"""OpenAI's Embeddings API."""

from warmfleet.protocol.spec import ApiSpec


class EmbeddingsSpec(ApiSpec):
    path = "/v1/embeddings"
    is_generative = False
    prompt_field = "input"
    default_truncation_side = "right"
