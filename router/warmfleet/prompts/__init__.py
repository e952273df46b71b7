"""Renders and tokenizes a request as vLLM does, and computes its block hashes."""
