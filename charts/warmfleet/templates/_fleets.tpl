{{/* The spec of each VLLMFleet, by name, as JSON. Empty in a router-only install. */}}
{{- define "warmfleet.fleets" -}}
{{- $fleets := deepCopy .Values.fleets }}
{{- with .Values.model }}
{{- $name := include "warmfleet.fullname" $ }}
{{- if hasKey $fleets $name }}
{{- fail (printf "fleets.%s: `model` already creates a fleet with that name" $name) }}
{{- end }}
{{- $_ := set $fleets $name (dict "model" .) }}
{{- end }}

{{- if and $fleets .Values.existingEngines.selector }}
{{- fail "existingEngines.selector: set either this, or model and fleets, but not both" }}
{{- else if not (or $fleets .Values.existingEngines.selector) }}
{{- fail "model: nothing to serve. Pass --set model=NAME, or --set existingEngines.selector.LABEL=VALUE for vLLM Pods that you already run" }}
{{- end }}

{{- $secrets := .Values.secrets }}
{{- $secretEnv := concat
  (include "warmfleet.secretEnvVar" (list "HF_TOKEN" $secrets.huggingFace.name $secrets.huggingFace.key) | fromYamlArray)
  (include "warmfleet.secretEnvVar" (list "VLLM_API_KEY" $secrets.engineKey.name $secrets.engineKey.key) | fromYamlArray) }}

{{- $specs := dict }}
{{- range $name, $overrides := $fleets }}
{{- $spec := deepCopy $.Values.engines }}
{{- range $field, $value := $overrides }}
{{- $_ := set $spec $field $value }}
{{- end }}
{{- $_ := required (printf "fleets.%s.model: a fleet needs a model" $name) $spec.model }}
{{- /* Autoscalers write `replicas`. If Helm set it too, an upgrade would overwrite their count or conflict. */}}
{{- $_ := set $spec "declaredReplicas" $spec.replicas }}
{{- $_ := unset $spec "replicas" }}
{{- if eq $spec.engine "simulated" }}
{{- $_ := set $spec "image" (include "warmfleet.image" $) }}
{{- end }}
{{- with $secretEnv }}
{{- $_ := set $spec "env" (concat . ($spec.env | default list)) }}
{{- end }}
{{- with $.Values.imagePullSecrets }}
{{- $all := concat (dig "podTemplate" "spec" "imagePullSecrets" list $spec) . | uniq }}
{{- $_ := mergeOverwrite $spec (dict "podTemplate" (dict "spec" (dict "imagePullSecrets" $all))) }}
{{- end }}
{{- $_ := set $specs $name $spec }}
{{- end }}
{{- toJson $specs }}
{{- end }}
