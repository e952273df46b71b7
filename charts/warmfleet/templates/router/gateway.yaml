{{- $gateway := .Values.gateway }}
{{- if $gateway.enabled }}
{{- $name := include "warmfleet.fullname" . }}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmfleet.metadata" (list . "picker") | nindent 2 }}
spec:
  selector:
    {{- include "warmfleet.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc, port: 9002, targetPort: picker, appProtocol: {{ if $gateway.tlsSecret }}https{{ else }}kubernetes.io/h2c{{ end }} }
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "warmfleet.metadata" (list . "engine") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "warmfleet.engineLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ include "warmfleet.enginePort" . }}
  endpointPickerRef:
    name: {{ $name }}-picker
    port: {number: 9002}
    # Otherwise an outage would forward requests unauthenticated and without a cache salt.
    failureMode: FailClose
{{- with $gateway.parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "warmfleet.metadata" (list $ "router") | nindent 2 }}
spec:
  parentRefs: {{ toJson . }}
  {{- with $gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
        {{- range $gateway.extraPaths }}
        - path: {type: Exact, value: {{ quote . }} }
        {{- end }}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}-engine}
      # No limit: a generation can take many minutes.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
