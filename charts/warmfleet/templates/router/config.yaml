{{- if not .Values.secrets.config }}
{{- $config := deepCopy .Values.config }}
{{- /* Helm drops a null itself, except under --reuse-values. */}}
{{- if kindIs "map" $config.tenants }}
{{- range $name, $tenant := $config.tenants }}
{{- if kindIs "invalid" $tenant }}{{ $_ := unset $config.tenants $name }}{{ end }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "warmfleet.metadata" (list . "config") | nindent 2 }}
data:
  config.yaml: {{ toYaml $config | b64enc }}
{{- end }}
