# A fleet with defaults only, and one that sets every spec field of release 0.1.0.
apiVersion: warmfleet.io/v1alpha1
kind: VLLMFleet
metadata: {name: minimal, uid: uid-1}
spec: {model: org/model, image: "vllm/vllm-openai:v0.36.0"}
---
apiVersion: warmfleet.io/v1alpha1
kind: VLLMFleet
metadata: {name: full, uid: uid-2}
spec:
  model: org/model
  image: warmfleet:0.1.0
  revision: main
  engine: simulated
  gpus: 2
  args: [--max-model-len, "8192"]
  env:
    - {name: LOG_LEVEL, value: debug}
    - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}
  resources: {requests: {cpu: 4}, limits: {memory: 64Gi}}
  modelCache: {persistentVolumeClaim: {claimName: models}}
  sharedMemory: 4Gi
  podTemplate:
    metadata: {labels: {team: search}, annotations: {owner: search}}
    spec: {nodeSelector: {pool: gpu}, imagePullSecrets: [{name: registry}]}
  loadSeconds: 600
  handOverSeconds: 30
  finishSeconds: 120
  replicas: 3
  declaredReplicas: 3
  autoscaling: {minReplicas: 2, maxReplicas: 8}
  warmUpSeconds: 20
  maxUnavailable: 2
