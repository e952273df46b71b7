{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "warmfleet.monitoringMetadata" (list $ "router" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "warmfleet.selectorLabels" (list $ "admin") | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ .interval | quote }}
{{- end }}
{{- end }}
---
{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "warmfleet.monitoringMetadata" (list $ "engine" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "warmfleet.engineLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    - interval: {{ .interval | quote }}
      {{- if $.Values.existingEngines.selector }}
      portNumber: {{ include "warmfleet.enginePort" $ }}
      {{- else }}
      port: http
      {{- end }}
{{- end }}
{{- end }}
