{{/* Not empty if the chart deploys Valkey. */}}
{{- define "warmfleet.deploysValkey" -}}
{{- $needed := .Values.valkey.enabled }}
{{- if kindIs "map" .Values.config.tenants }}
{{- range compact (values .Values.config.tenants) }}
{{- $needed = or $needed .response_cache .limits }}
{{- end }}
{{- end }}
{{- if and $needed (not .Values.secrets.valkeyUrl.name) }}true{{ end }}
{{- end }}

{{- define "warmfleet.valkeyPassword" -}}
{{ include "warmfleet.secretEnvVar" (list "VALKEY_PASSWORD" (include "warmfleet.keysSecret" .) "valkey-password") }}
{{- end }}

{{/* The router's `env` entries for connecting to Valkey, if there is one. */}}
{{- define "warmfleet.valkeyEnv" -}}
{{- if include "warmfleet.deploysValkey" . -}}
{{ include "warmfleet.valkeyPassword" . }}
- name: WARMFLEET_VALKEY_URL
  value: valkey://:$(VALKEY_PASSWORD)@{{ include "warmfleet.fullname" . }}-valkey:6379
{{- else }}
{{- $url := .Values.secrets.valkeyUrl }}
{{- include "warmfleet.secretEnvVar" (list "WARMFLEET_VALKEY_URL" $url.name $url.key) }}
{{- end }}
{{- end }}
