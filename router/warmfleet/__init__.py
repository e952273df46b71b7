"""A cache-aware router for vLLM fleets."""
