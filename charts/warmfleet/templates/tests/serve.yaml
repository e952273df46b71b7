{{- $models := list }}
{{- range include "warmfleet.fleets" . | fromJson }}
{{- if or .declaredReplicas .autoscaling }}
{{- $models = append $models .model | uniq }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "warmfleet.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "warmfleet.pod" . | nindent 2 }}
  {{- with .Values.operator.scheduling }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "warmfleet.container" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/helm_test.py" | trim | nindent 10 }}
      env:
        - {name: URL, value: "http://{{ include "warmfleet.fullname" . }}:{{ .Values.service.port }}"}
        - {name: MODEL_COUNT, value: "{{ len $models }}"}
        - name: API_KEY
          valueFrom:
            secretKeyRef: {{ include "warmfleet.clientKey" . }}
      resources: {{ toJson .Values.operator.resources }}
