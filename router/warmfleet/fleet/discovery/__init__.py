"""Discovery of replicas and peer routers, through DNS or Kubernetes."""
