"""The Kubernetes operator that resizes a fleet without losing its caches."""
