"""Runs a workload against any OpenAI-compatible URL."""
