"""Subscribes to the KV events that replicas publish, and indexes their blocks."""
