{{- $router := .Values.router }}
{{- $secrets := .Values.secrets }}
{{- $keys := include "warmfleet.keysSecret" . }}
{{- $pickerTlsSecret := and .Values.gateway.enabled .Values.gateway.tlsSecret }}
{{- /* How long a terminating router still accepts connections, while its removal from Services propagates. */}}
{{- $graceSeconds := 5 }}
{{ include "warmfleet.deployment" (list . "router") }}
      terminationGracePeriodSeconds: {{ add $graceSeconds $router.finishSeconds }}
      containers:
        - name: router
          {{- $overrides := dict "securityContext" ($router.securityContext | default dict) }}
          {{- mergeOverwrite (include "warmfleet.container" . | fromYaml) $overrides | toYaml | nindent 10 }}
          args:
            - serve
            # Empty: every address, IPv4 and IPv6.
            - --host=
            - --port=8000
            # Probes, the operator and peer routers use the Pod's IP. The NetworkPolicy restricts access.
            - --admin-host=
            - --admin-port=9090
            - --selector={{ include "warmfleet.engineLabels" . | include "warmfleet.formatSelector" }}
            - --replica-port={{ include "warmfleet.enginePort" . }}
            - --config-secret={{ include "warmfleet.configSecret" . }}
            - --peer-selector={{ include "warmfleet.selectorLabels" (list . "router") | include "warmfleet.formatSelector" }}
            {{- if not .Values.existingEngines.selector }}
            - --watch-fleets
            {{- end }}
            - --shutdown-grace={{ $graceSeconds }}
            {{- if .Values.gateway.enabled }}
            - --picker-port=9002
            {{- end }}
            {{- if $pickerTlsSecret }}
            - --picker-tls-directory=/picker-tls
            {{- end }}
            {{- range $router.args }}
            - {{ toJson . }}
            {{- end }}
          env:
            {{- range list
              (list "WARMFLEET_API_KEY" $keys "api-key")
              (list "WARMFLEET_ADMIN_KEY" $keys "admin-key")
              (list "WARMFLEET_SALT_SECRET" $keys "salt-secret")
              (list "WARMFLEET_ENGINE_KEY" $secrets.engineKey.name $secrets.engineKey.key)
              (list "HF_TOKEN" $secrets.huggingFace.name $secrets.huggingFace.key) }}
            {{- with include "warmfleet.secretEnvVar" . }}
            {{- nindent 12 . }}
            {{- end }}
            {{- end }}
            {{- with include "warmfleet.valkeyEnv" . }}
            {{- nindent 12 . }}
            {{- end }}
            {{- range $router.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with $router.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9090}
            {{- if .Values.gateway.enabled }}
            - {name: picker, containerPort: 9002}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $router.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $pickerTlsSecret }}
            - {name: picker-tls, mountPath: /picker-tls, readOnly: true}
            {{- end }}
            {{- range $router.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $pickerTlsSecret }}
        - {name: picker-tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range $router.volumes }}
        - {{ toJson . }}
        {{- end }}
---
{{ include "warmfleet.disruptionBudget" (list . "router") }}
---
{{ include "warmfleet.serviceAccountWithRole" (list . "router") }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "warmfleet.configSecret" . | quote }}]
    verbs: [list, watch]
  {{- if not .Values.existingEngines.selector }}
  - apiGroups: [warmfleet.io]
    resources: [vllmfleets]
    verbs: [list, watch]
  {{- end }}
