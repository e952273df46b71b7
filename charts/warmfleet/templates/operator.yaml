{{- if not .Values.existingEngines.selector }}
{{ include "warmfleet.deployment" (list . "operator") }}
      containers:
        - name: operator
          {{- include "warmfleet.container" . | nindent 10 }}
          args:
            - operator
            - --router-selector={{ include "warmfleet.selectorLabels" (list . "router") | include "warmfleet.formatSelector" }}
            {{- if .Values.monitoring.serviceMonitor.enabled }}
            - --metrics-port=9090
          ports: [{name: metrics, containerPort: 9090}]
            {{- end }}
          {{- with include "warmfleet.secretEnvVar" (list "WARMFLEET_ENGINE_KEY" .Values.secrets.engineKey.name .Values.secrets.engineKey.key) }}
          env:
            {{- nindent 12 . }}
          {{- end }}
          resources: {{ toJson .Values.operator.resources }}
---
{{ include "warmfleet.disruptionBudget" (list . "operator") }}
---
{{ include "warmfleet.serviceAccountWithRole" (list . "operator") }}
rules:
  - apiGroups: [warmfleet.io]
    resources: [vllmfleets]
    verbs: [get, list, watch, patch]
  - apiGroups: [warmfleet.io]
    resources: [vllmfleets/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    # A ConfigMap tells a multi-node replica's workers their leader's address.
    resources: [events, configmaps]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, create, patch, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [warmfleet-operator]
    verbs: [get, update]
---
# Two releases would share one operator and each other's engines. The fixed name makes a second install fail.
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmfleet-allows-one-release-in-a-namespace
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "warmfleet.labels" (list . "operator") | nindent 4 }}
{{- end }}
