{{- with .Values.router.autoscaling }}
{{- if .enabled }}
{{- $minimum := .minReplicas | default 2 | int }}
{{- $maximum := .maxReplicas | default 8 | int }}
{{- if gt $minimum $maximum }}
{{- fail (printf "router.autoscaling: minReplicas (%d) exceeds maxReplicas (%d)" $minimum $maximum) }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "warmfleet.metadata" (list $ "router") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "warmfleet.fullname" $ }}-router}
  minReplicas: {{ $minimum }}
  maxReplicas: {{ $maximum }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .targetCPUUtilizationPercentage | default 60 }}}
{{- end }}
{{- end }}
