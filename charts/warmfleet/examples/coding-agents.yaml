# Coding agents: tool calls, and long conversations that outlast the GPU cache in host memory.
model: Qwen/Qwen3-Coder-30B-A3B-Instruct

engines:
  gpus: 2
  args: [--enable-auto-tool-choice, --tool-call-parser, qwen3_coder, --max-model-len, "131072"]
  kvOffload: {hostMemory: 384Gi, peerTransfer: true}
  autoscaling: {minReplicas: 2, maxReplicas: 8}
  modelCache: {persistentVolumeClaim: {claimName: models}}  # ReadWriteMany
