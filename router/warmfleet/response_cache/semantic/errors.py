"""The part of the semantic cache that is importable without the `similar` extra."""

MISSING_EXTRA_MESSAGE = "The semantic cache needs the `similar` extra: pip install '.[similar]'"


class EmbedderError(Exception):
    """The embedder is unavailable, or returned an invalid vector."""
