"""The Kubernetes client that the router and the operator share."""
