{{- with .Values.monitoring.serviceMonitor }}
{{- if and .enabled (not $.Values.existingEngines.selector) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "warmfleet.monitoringMetadata" (list $ "operator" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "warmfleet.selectorLabels" (list $ "operator") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval | quote }}
      # The alerts select the routers' job.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ printf "%s-admin" (include "warmfleet.fullname" $) | quote }}}
{{- end }}
{{- end }}
