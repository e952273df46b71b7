model: org/model
engines:
  image: vllm/vllm-openai:v0.36.0
  replicas: 2
  gpus: 1
  args: []
fleets: {}
existingEngines:
  selector: {}
  port: 8000
  isolate: false
config:
  tenants:
    default:
      api_keys:
        - env: WARMFLEET_API_KEY
secrets:
  keys: ""
  config: ""
  huggingFace: {name: "", key: token}
  engineKey: {name: "", key: api-key}
  valkeyUrl: {name: "", key: url}
image:
  repository: warmfleet
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
router:
  replicas: 2
  finishSeconds: 300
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
  scheduling: {}
operator:
  applyCRD: true
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}
  podLabels: {}
  podAnnotations: {}
  scheduling: {}
valkey:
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
  tlsSecret: ""
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
gateway:
  enabled: false
  parentRefs: []
  hostnames: []
networkPolicy:
  enabled: true
  monitoring: []
  gateways: []
monitoring:
  serviceMonitor: {enabled: false, labels: {}, interval: 15s}
  podMonitor: {enabled: false, labels: {}, interval: 15s}
  alerts: {enabled: false, labels: {}}
  grafanaDashboard: {enabled: false, labels: {grafana_dashboard: "1"}, annotations: {}}
