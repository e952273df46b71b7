{{/* Short enough for a fleet's name, and for any suffix that the chart adds. */}}
{{- define "warmfleet.fullname" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-warmfleet") (contains "warmfleet" .Release.Name) -}}
{{- /* A Service's name cannot start with a digit. */ -}}
{{- regexReplaceAll "^([0-9])" $name "w${1}" | replace "." "-" | trunc 52 | trimAll "-" -}}
{{- end }}

{{- define "warmfleet.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "warmfleet.keysSecret" -}}
{{ .Values.secrets.keys | default (print (include "warmfleet.fullname" .) "-keys") }}
{{- end }}

{{/* Not empty if the router forwards clients' API keys for vLLM to authenticate. */}}
{{- define "warmfleet.isPassthrough" -}}
{{ if and (kindIs "string" .Values.config.tenants) (not .Values.secrets.config) }}true{{ end }}
{{- end }}

{{/* The Secret's name and key, as JSON, of an API key that a client can use. */}}
{{- define "warmfleet.clientKey" -}}
{{- if and (include "warmfleet.isPassthrough" .) .Values.secrets.engineKey.name }}
{{- toJson .Values.secrets.engineKey }}
{{- else }}
{{- dict "name" (include "warmfleet.keysSecret" .) "key" "api-key" | toJson }}
{{- end }}
{{- end }}

{{- define "warmfleet.configSecret" -}}
{{ .Values.secrets.config | default (print (include "warmfleet.fullname" .) "-config") }}
{{- end }}

{{/* Arguments: (list ROOT COMPONENT). A Deployment's selector is immutable, so these labels must never change. */}}
{{- define "warmfleet.selectorLabels" -}}
app.kubernetes.io/name: warmfleet
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Arguments: (list ROOT COMPONENT). */}}
{{- define "warmfleet.labels" -}}
{{- $root := first . -}}
{{- $labels := dict
  "app.kubernetes.io/version" ($root.Chart.AppVersion | replace "+" "_")
  "app.kubernetes.io/managed-by" $root.Release.Service
  "helm.sh/chart" (print "warmfleet-" $root.Chart.Version | replace "+" "_") -}}
{{ merge $labels (include "warmfleet.podLabels" . | fromYaml) | toYaml }}
{{- end }}

{{/* Arguments: (list ROOT COMPONENT). They omit the version, so that it restarts no Pod. */}}
{{- define "warmfleet.podLabels" -}}
{{ merge (include "warmfleet.selectorLabels" . | fromYaml) ((first .).Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Arguments: (list ROOT COMPONENT). The metadata of an object that is named after its component. */}}
{{- define "warmfleet.metadata" -}}
name: {{ include "warmfleet.fullname" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "warmfleet.labels" . | nindent 2 }}
{{- end }}

{{/* The operator puts these labels on the Pods of every fleet, including one applied by hand. */}}
{{- define "warmfleet.engineLabels" -}}
{{- with .Values.existingEngines.selector -}}
{{ toYaml . }}
{{- else -}}
app.kubernetes.io/name: warmfleet
app.kubernetes.io/component: engine
{{- end }}
{{- end }}

{{- define "warmfleet.enginePort" -}}
{{ if .Values.existingEngines.selector }}{{ .Values.existingEngines.port }}{{ else }}8000{{ end }}
{{- end }}

{{/* Formats YAML labels as `key=value,key=value`. */}}
{{- define "warmfleet.formatSelector" -}}
{{- $terms := list }}
{{- range $key, $value := fromYaml . }}
{{- $terms = append $terms (print $key "=" $value) }}
{{- end }}
{{- join "," $terms }}
{{- end }}
