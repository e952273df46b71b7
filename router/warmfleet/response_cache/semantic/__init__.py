"""The semantic cache: serves the cached response of a paraphrased query."""
