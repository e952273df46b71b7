apiVersion: v1
kind: Service
metadata:
  name: {{ include "warmfleet.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "warmfleet.labels" (list . "router") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "warmfleet.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
{{- /* A separate Service, so that a LoadBalancer for the API never publishes the admin port. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmfleet.metadata" (list . "admin") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "warmfleet.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
