"""Metrics, the request log, OpenTelemetry spans and the dashboard."""
