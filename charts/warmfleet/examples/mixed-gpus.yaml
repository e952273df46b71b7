# One model on two GPU types. Fleets of one model form one pool, and the routers measure each type.
engines:
  args: [--max-model-len, "32768"]

fleets:
  qwen-h100:
    model: Qwen/Qwen3-32B
    replicas: 2
    podTemplate: {spec: {nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}}
  qwen-l40s:
    model: Qwen/Qwen3-32B
    gpus: 2
    autoscaling: {minReplicas: 1, maxReplicas: 8}
    podTemplate: {spec: {nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}}}
