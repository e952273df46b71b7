# The model to serve: a Hugging Face name, or a path in the engine's container.
model: ""

# Settings for every fleet. Any field of a VLLMFleet's spec is allowed here (docs/vllmfleet.md).
engines:
  image: vllm/vllm-openai:v0.36.0
  # Applied when you change it. Otherwise an upgrade keeps the count that kubectl or an autoscaler set.
  replicas: 2
  # NVIDIA GPUs for each Pod. The operator derives the tensor-parallel size from it.
  gpus: 1
  # Additional arguments for `vllm serve`.
  args: []
  # With minReplicas: 0 an idle fleet has no Pod. Set the model's max_queue_seconds above its start time.
  # autoscaling: {minReplicas: 2, maxReplicas: 8}
  # nodes: 2
  # adapters: [{name: sql, source: org/sql-lora}]
  # kvOffload: {hostMemory: 192Gi, peerTransfer: true}
  # modelCache: {persistentVolumeClaim: {claimName: models}}
  # podTemplate: {spec: {nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}}

# Additional fleets, by name. A field given here replaces the same field of `engines`.
fleets: {}
  # coder: {model: Qwen/Qwen3-Coder-30B-A3B-Instruct, gpus: 2}
  # For prefill/decode, give two fleets one model and a `role` each: examples/prefill-decode.yaml.

# vLLM Pods that you already run in this namespace, instead of `model` and `fleets`.
# Only the router is installed: pass --skip-crds too.
existingEngines:
  # Their labels, such as {app: vllm}.
  selector: {}
  # vLLM's port.
  port: 8000
  # Put them under the NetworkPolicy, which blocks every client that still calls them directly.
  isolate: false

# The router's config file. A change takes effect without a restart.
config:
  tenants:
    # Has the generated API key. `api_keys: []` disables this tenant.
    default:
      api_keys:
        - env: WARMFLEET_API_KEY
  # Non-public hosts that tenants' image, audio and video URLs may name.
  # allowed_media_hosts: [images.internal]
  # A model's SLO, and how long a request may wait in its queue. A tenant can have its own `slo`.
  # models: {Qwen/Qwen3-8B: {slo: {ttft_seconds: 5, tpot_seconds: 0.1}, max_queue_seconds: 30}}

# Secrets of your own, in the release's namespace.
secrets:
  # Has api-key, admin-key, salt-secret and valkey-password. Without it, the first install generates them.
  keys: ""
  # Has the key config.yaml, which then replaces `config`.
  config: ""
  # A Hugging Face token, for a gated model. Engines and routers both get it.
  huggingFace: {name: "", key: token}
  # vLLM's --api-key. Routers and the operator send it, and the chart's own engines require it.
  engineKey: {name: "", key: api-key}
  # The URL of a Valkey that you run, instead of the chart's: valkey://:PASSWORD@HOST:6379.
  valkeyUrl: {name: "", key: url}

# warmfleet's own image, built from the repository's Dockerfile.
image:
  repository: warmfleet
  # The chart's appVersion, if empty.
  tag: ""
  # sha256:..., which pins the image whatever the tag.
  digest: ""
  pullPolicy: IfNotPresent

# For every object of the chart, and warmfleet's own Pods. Engines' labels go in engines.podTemplate.
commonLabels: {}

# For every Pod, engines included: [{name: my-registry}].
imagePullSecrets: []

router:
  replicas: 2
  # How long a terminating router may take to finish its streams.
  finishSeconds: 300
  # Added to the router's container: `warmfleet serve` arguments, environment variables and volumes.
  args: []
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 4Gi}
  podLabels: {}
  podAnnotations: {}
  # nodeSelector, tolerations, affinity or priorityClassName, as in a Pod.
  scheduling: {}
  # Replaces the default, a preference for different nodes. labelSelector defaults to the routers'.
  topologySpreadConstraints: []
  # Merged over the defaults, which meet the `restricted` Pod Security Standard.
  podSecurityContext: {}
  securityContext: {}
  serviceAccount:
    # An existing account to bind the routers' Role to, instead of creating one.
    name: ""
    annotations: {}
  # A HorizontalPodAutoscaler, which then replaces `replicas`.
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, targetCPUUtilizationPercentage: 60}

# Its `scheduling` also applies to the setup Job and the test Pod.
operator:
  # Apply the CRD at each install and upgrade, which needs cluster-scoped permissions.
  applyCRD: true
  # One is the leader, and the rest are standbys.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}
  podLabels: {}
  podAnnotations: {}
  scheduling: {}

# Shares rate limits and the response cache between routers. Its memory is derived from config.limits.answer_bytes.
valkey:
  # It is also deployed when a tenant in `config` has `limits` or a `response_cache`.
  enabled: false
  image: valkey/valkey:9.1.0
  scheduling: {}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # A Secret with the host's certificate.
  tlsSecret: ""
  # Whatever the controller, it must not buffer responses, and needs timeouts longer than a generation.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    # The router has its own limit, and returns a JSON error.
    nginx.ingress.kubernetes.io/proxy-body-size: "0"

# Makes the routers the endpoint picker of an InferencePool too (docs/gateway.md).
# Needs the Gateway API Inference Extension's CRDs, and the gateway's Pods in networkPolicy.gateways.
gateway:
  enabled: false
  # The Gateways that an HTTPRoute attaches to: [{name: my-gateway}]. With none, write your own route.
  parentRefs: []
  hostnames: []
  # Exact paths that the HTTPRoute matches besides /v1: [/tokenize, /rerank]. They take precedence
  # over the prefixes of other HTTPRoutes on the same hostname.
  extraPaths: []
  # A kubernetes.io/tls Secret, with which the picker serves TLS. Envoy AI Gateway requires that.
  tlsSecret: ""

# Engines' event sockets carry prompts and salts in clear text, so only routers may reach them.
# The routers' admin port shows tenant names and traffic without a key, and is restricted too.
# Each list holds NetworkPolicy peers, such as:
#   - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
#     podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}
networkPolicy:
  enabled: true
  # May reach the routers' admin port and the engines' HTTP port.
  monitoring: []
  # May reach the engines' HTTP port and the picker.
  gateways: []

# The first three need the Prometheus Operator's CRDs, and Prometheus in networkPolicy.monitoring.
monitoring:
  # Scrapes the routers, and the operator.
  serviceMonitor: {enabled: false, labels: {}, interval: 15s}
  # Scrapes the engines.
  podMonitor: {enabled: false, labels: {}, interval: 15s}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar.
  grafanaDashboard: {enabled: false, labels: {grafana_dashboard: "1"}, annotations: {}}
