{{/* Arguments: (list ROOT COMPONENT). */}}
{{- define "warmfleet.serviceAccountName" -}}
{{- $values := get (first .).Values (last .) | default dict -}}
{{ dig "serviceAccount" "name" "" $values | default (print (include "warmfleet.fullname" (first .)) "-" (last .)) | quote }}
{{- end }}

{{/* Arguments: (list ROOT COMPONENT). A ServiceAccount, bound to a Role whose rules the caller adds. */}}
{{- define "warmfleet.serviceAccountWithRole" -}}
{{- $name := print (include "warmfleet.fullname" (first .)) "-" (last .) }}
{{- $metadata := include "warmfleet.metadata" . }}
{{- if eq (last .) "setup" }}
{{- $metadata = print $metadata "\n" (include "warmfleet.setupHook" -1) }}
{{- end }}
{{- $account := get (first .).Values (last .) | default dict | dig "serviceAccount" dict }}
{{- if not $account.name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
  {{- with $account.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "warmfleet.serviceAccountName" . }}, namespace: {{ (first .).Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
{{- end }}

{{/* Argument: the hook weight. The setup Job's resources exist only while it runs. */}}
{{- define "warmfleet.setupHook" -}}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
