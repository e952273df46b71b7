# A 70B model on four 80 GB GPUs for each replica. The tensor-parallel size is 4.
model: meta-llama/Llama-3.3-70B-Instruct

engines:
  replicas: 2
  gpus: 4
  args: [--max-model-len, "32768"]
  resources:
    requests: {ephemeral-storage: 160Gi}  # Each Pod downloads 141 GB of weights.

secrets:
  huggingFace: {name: hf-token}
