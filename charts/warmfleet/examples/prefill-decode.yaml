# A 70B model with separate prefill and decode replicas, each role autoscaled by its own load.
# Check with `warmfleet simulate` first that a split suits your traffic.
engines:
  gpus: 4
  args: [--max-model-len, "32768"]
  resources:
    requests: {ephemeral-storage: 160Gi}
    # NIXL uses TCP unless the Pods have an RDMA device, under your device plugin's name.
    # limits: {rdma/ib: 1}

fleets:
  llama-prefill:
    model: meta-llama/Llama-3.3-70B-Instruct
    role: prefill
    kvOffload: {hostMemory: 192Gi}
    autoscaling: {minReplicas: 1, maxReplicas: 4}
  llama-decode:
    model: meta-llama/Llama-3.3-70B-Instruct
    role: decode
    autoscaling: {minReplicas: 2, maxReplicas: 8}

config:
  models:
    meta-llama/Llama-3.3-70B-Instruct:
      slo: {ttft_seconds: 5, tpot_seconds: 0.04}

secrets:
  huggingFace: {name: hf-token}
