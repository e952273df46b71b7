# Weights that are already on a volume, with no access to Hugging Face.
model: /models/Qwen3-8B

engines:
  args: [--served-model-name, qwen]
  modelCache: {persistentVolumeClaim: {claimName: weights, readOnly: true}}
  env: [{name: HF_HUB_OFFLINE, value: "1"}]

# The routers read the tokenizer from the same path.
router:
  volumes: [{name: weights, persistentVolumeClaim: {claimName: weights, readOnly: true}}]
  volumeMounts: [{name: weights, mountPath: /models, readOnly: true}]

config:
  models:
    qwen: {tokenizer: /models/Qwen3-8B}
