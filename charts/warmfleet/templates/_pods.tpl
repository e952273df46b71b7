{{/* The spec fields shared by every Pod except engines. */}}
{{- define "warmfleet.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "warmfleet.container" -}}
image: {{ include "warmfleet.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "warmfleet.containerSecurity" . }}
{{- end }}

{{- define "warmfleet.containerSecurity" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Arguments: (list ROOT COMPONENT). A Deployment, up to its containers, which the caller adds. */}}
{{- define "warmfleet.deployment" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmfleet.metadata" . | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $values) }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "warmfleet.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "warmfleet.selectorLabels" . | fromYaml) $values.podLabels ($root.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- $overrides := dict "securityContext" ($values.podSecurityContext | default dict) }}
      {{- mergeOverwrite (include "warmfleet.pod" $root | fromYaml) $overrides | toYaml | nindent 6 }}
      serviceAccountName: {{ include "warmfleet.serviceAccountName" . }}
      {{- with $values.scheduling }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
        {{- $selector := dict "labelSelector" (dict "matchLabels" (include "warmfleet.selectorLabels" . | fromYaml)) }}
        {{- $byNode := dict "topologyKey" "kubernetes.io/hostname" "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" }}
        {{- range $values.topologySpreadConstraints | default (list $byNode) }}
        - {{ ternary . (merge (dict) . $selector) (hasKey . "labelSelector") | toJson }}
        {{- end }}
{{- end }}

{{/* Arguments: (list VARIABLE SECRET KEY). An entry of `env`, or nothing if no Secret is named. */}}
{{- define "warmfleet.secretEnvVar" -}}
{{- if index . 1 -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . | quote }}}
{{- end }}
{{- end }}

{{/* Arguments: (list ROOT COMPONENT). */}}
{{- define "warmfleet.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warmfleet.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmfleet.selectorLabels" . | nindent 6 }}
{{- end }}
