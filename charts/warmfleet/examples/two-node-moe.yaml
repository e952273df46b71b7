# A mixture of experts on two nodes of eight GPUs for each replica. With one pipeline stage on each
# node, the tensor-parallel size is 8, and only activations cross the network.
model: Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8

engines:
  replicas: 2
  nodes: 2
  gpus: 8
  args: [--pipeline-parallel-size, "2", --enable-expert-parallel, --max-model-len, "131072"]
  modelCache: {persistentVolumeClaim: {claimName: models}}  # ReadWriteMany
  loadSeconds: 7200
