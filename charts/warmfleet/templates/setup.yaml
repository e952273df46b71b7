{{- /*
A Job generates the keys, because random values in a template would differ at each rendering. It
also applies the CRD, because Helm never upgrades crds/.
*/}}
{{- $name := print (include "warmfleet.fullname" .) "-setup" }}
{{- $generatesKeys := not .Values.secrets.keys }}
{{- $appliesCRD := and .Values.operator.applyCRD (not .Values.existingEngines.selector) }}
{{- if or $generatesKeys $appliesCRD }}
{{ include "warmfleet.serviceAccountWithRole" (list . "setup") }}
{{- if $generatesKeys }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "warmfleet.keysSecret" . }}]
    verbs: [get, patch]
{{- end }}
{{- if $appliesCRD }}
{{- $clusterName := print $name ":" .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterName }}
  labels:
    {{- include "warmfleet.labels" (list . "setup") | nindent 4 }}
  {{- include "warmfleet.setupHook" -2 | nindent 2 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [vllmfleets.warmfleet.io]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterName }}
  labels:
    {{- include "warmfleet.labels" (list . "setup") | nindent 4 }}
  {{- include "warmfleet.setupHook" -1 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterName | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "warmfleet.metadata" (list . "setup") | nindent 2 }}
  {{- include "warmfleet.setupHook" 0 | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "warmfleet.podLabels" (list . "setup") | nindent 8 }}
    spec:
      {{- include "warmfleet.pod" . | nindent 6 }}
      {{- with .Values.operator.scheduling }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      containers:
        {{- if $generatesKeys }}
        - name: keys
          {{- include "warmfleet.container" . | nindent 10 }}
          args: [operator, make-secret, {{ include "warmfleet.keysSecret" . }}, api-key, admin-key, salt-secret, valkey-password]
          resources: {{ toJson .Values.operator.resources }}
        {{- end }}
        {{- if $appliesCRD }}
        - name: crd
          {{- include "warmfleet.container" . | nindent 10 }}
          args: [operator, apply-crd]
          resources: {{ toJson .Values.operator.resources }}
        {{- end }}
{{- end }}
