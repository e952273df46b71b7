{{- $policy := .Values.networkPolicy }}
{{- $existing := .Values.existingEngines }}
{{- if $policy.enabled }}
{{- $operators := include "warmfleet.selectorLabels" (list . "operator") | fromYaml }}
{{- $routers := include "warmfleet.selectorLabels" (list . "router") | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmfleet.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson $routers }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - ports: [{port: 9090}]
      from:
        - podSelector:
            matchLabels: {{ toJson $operators }}
        # Routers read each other's dispatch events and metrics.
        - podSelector:
            matchLabels: {{ toJson $routers }}
        {{- range $policy.monitoring }}
        - {{ toJson . }}
        {{- end }}
    {{- if .Values.gateway.enabled }}
    # The picker's responses contain cache salts and the engines' API key.
    - ports: [{port: 9002}]
      from: {{ $policy.gateways | default nil | required "networkPolicy.gateways: must select the gateway's Pods, or they cannot reach the picker and the engines" | toJson }}
    {{- end }}
{{- if include "warmfleet.deploysValkey" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmfleet.metadata" (list . "valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmfleet.selectorLabels" (list . "valkey") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ toJson $routers }}
{{- end }}
{{- if or (not $existing.selector) $existing.isolate }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmfleet.metadata" (list . "engine") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmfleet.engineLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ toJson $routers }}
        {{- if $existing.selector }}
        # The Pods of a multi-node engine connect to each other.
        - podSelector:
            matchLabels:
              {{- include "warmfleet.engineLabels" . | nindent 14 }}
        {{- end }}
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with concat $policy.monitoring $policy.gateways }}
    - ports: [{port: {{ include "warmfleet.enginePort" $ }}}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- else if $existing.isolate }}
{{- fail "existingEngines.isolate: needs networkPolicy.enabled" }}
{{- end }}
