{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- /* The Prometheus operator names a job after the Service that it scrapes. */}}
{{- $release := printf "job=\"%s-admin\", namespace=%q" (include "warmfleet.fullname" $) $.Release.Namespace }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "warmfleet.monitoringMetadata" (list $ "alerts" .) | nindent 2 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace "job=\"warmfleet\"" $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
