{{/* Arguments: (list ROOT COMPONENT SETTINGS). Prometheus and Grafana select objects by the user's labels, so those take precedence. */}}
{{- define "warmfleet.monitoringMetadata" -}}
{{- $metadata := include "warmfleet.metadata" (initial .) | fromYaml -}}
{{- mergeOverwrite $metadata (pick (last .) "labels" "annotations") | toYaml -}}
{{- end }}
