{{- if include "warmfleet.deploysValkey" . }}
{{- $valkey := .Values.valkey }}
{{- /* 268435456 is the router's default. The factor of 2 covers allocator overhead, and 64 MiB holds rate limits. */}}
{{- $responseCacheBytes := dig "limits" "answer_bytes" 268435456 .Values.config | int64 }}
{{- $maxMemory := add (mul 2 $responseCacheBytes) 67108864 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmfleet.metadata" (list . "valkey") | nindent 2 }}
spec:
  replicas: 1
  # Two concurrent instances would not see each other's invalidations.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "warmfleet.selectorLabels" (list . "valkey") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmfleet.podLabels" (list . "valkey") | nindent 8 }}
    spec:
      {{- include "warmfleet.pod" . | nindent 6 }}
      {{- with $valkey.scheduling }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ quote $valkey.image }}
          {{- include "warmfleet.containerSecurity" . | nindent 10 }}
            # The image's own `valkey` user.
            runAsUser: 999
          command: [valkey-server]
          args: [--requirepass, $(VALKEY_PASSWORD), --save, "", --maxmemory, "{{ $maxMemory }}", --maxmemory-policy, volatile-lru]
          env:
            {{- include "warmfleet.valkeyPassword" . | nindent 12 }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: "{{ $responseCacheBytes }}"}
            limits: {memory: "{{ add $maxMemory $responseCacheBytes }}"}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "warmfleet.metadata" (list . "valkey") | nindent 2 }}
spec:
  selector:
    {{- include "warmfleet.selectorLabels" (list . "valkey") | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- end }}
