{{- with .Values.monitoring.grafanaDashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmfleet.monitoringMetadata" (list $ "grafana" .) | nindent 2 }}
data:
  warmfleet.json: |
    {{- $.Files.Get "files/grafana.json" | nindent 4 }}
{{- end }}
{{- end }}
