# Simulated replicas from warmfleet's own image, for a local cluster: no GPU, and no weights.
model: simulated

engines:
  engine: simulated
  replicas: 3
  gpus: 0
  resources:
    requests: {cpu: 100m, memory: 192Mi}

router:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}

operator:
  replicas: 1
