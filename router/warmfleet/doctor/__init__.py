"""Offline analysis of why a file of requests misses the prefix cache."""
