{{- /*
Engines connect to each other without authentication, on ports that vLLM and NIXL choose at run
time. Each policy admits only the Pods that need that: a multi-node fleet's own and, with peer
pulls or a role, those of the same model's fleets that also have one.
*/}}
{{- if .Values.networkPolicy.enabled }}
{{- $fleets := include "warmfleet.fleets" . | fromJson }}
{{- $roles := list "prefill" "decode" }}
{{- if $fleets }}
---
# Workers stay isolated while a rollout to one node replaces them, after their fleet's policy is gone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmfleet.metadata" (list . "worker") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: warmfleet, app.kubernetes.io/component: engine-worker}
  policyTypes: [Ingress]
---
# The operator loads adapters. The label covers a fleet applied by hand, and the last adapter's removal.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmfleet.metadata" (list . "lora") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: warmfleet, warmfleet.io/lora: "true"}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels:
              {{- include "warmfleet.selectorLabels" (list . "operator") | nindent 14 }}
{{- end }}
{{- range $name, $spec := $fleets }}
{{- $peers := list }}
{{- range $peerName, $peer := $fleets }}
{{- $isGroup := and (eq $peerName $name) (gt ($spec.nodes | default 1 | int) 1) }}
{{- $pulls := and ($spec.kvOffload).peerTransfer ($peer.kvOffload).peerTransfer }}
{{- $splits := and (has $spec.role $roles) (has $peer.role $roles) }}
{{- if or $isGroup (and (eq $peer.model $spec.model) (or $pulls $splits)) }}
{{- $peers = append $peers $peerName }}
{{- end }}
{{- end }}
{{- with $peers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-peers
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "warmfleet.labels" (list $ "engine") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {warmfleet.io/fleet: {{ quote $name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range . }}
        - podSelector:
            matchLabels: {warmfleet.io/fleet: {{ quote . }}}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
