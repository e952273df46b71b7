"""Clients for HTTP servers, Valkey and the Kubernetes API."""
