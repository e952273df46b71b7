{{- range $name, $spec := include "warmfleet.fleets" . | fromJson }}
---
apiVersion: warmfleet.io/v1alpha1
kind: VLLMFleet
metadata:
  name: {{ $name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "warmfleet.labels" (list $ "engine") | nindent 4 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- /* A multi-node fleet's budget depends on its Pods' states, so the operator maintains it. */}}
{{- if eq ($spec.nodes | default 1 | int) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-engines
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "warmfleet.labels" (list $ "engine") | nindent 4 }}
spec:
  maxUnavailable: {{ $spec.maxUnavailable | default 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      warmfleet.io/fleet: {{ $name | quote }}
      # A draining Pod is still Ready, but must not count as available.
      warmfleet.io/state: serving
{{- end }}
{{- end }}
