# Generated from spec.py by `python -m warmfleet_operator.generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vllmfleets.warmfleet.io
spec:
  group: warmfleet.io
  scope: Namespaced
  names:
    kind: VLLMFleet
    plural: vllmfleets
    shortNames:
    - vf
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Serving
      type: integer
      jsonPath: .status.servingReplicas
    - name: Updated
      type: integer
      jsonPath: .status.updatedReplicas
    - name: Draining
      type: integer
      jsonPath: .status.drainingReplicas
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Progressing")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: vLLM replicas of one model, resized without losing their caches.
        required:
        - spec
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z0-9-]{1,52}$')
          message: 'metadata.name is used in labels: it must have at most 52 characters and no dots'
        properties:
          spec:
            type: object
            required:
            - model
            - image
            properties:
              model:
                description: A Hugging Face model, or a path in the container.
                type: string
                pattern: ^[A-Za-z0-9/.][!-~]*$
                maxLength: 512
              image:
                description: The engine's image, such as `vllm/vllm-openai:v0.36.0`.
                type: string
                pattern: ^[A-Za-z0-9/.][!-~]*$
                maxLength: 512
              revision:
                description: The model's branch, tag or commit.
                type: string
                pattern: ^[A-Za-z0-9/.][!-~]*$
                maxLength: 512
              engine:
                description: '`simulated` runs `warmfleet engine`, from warmfleet''s own image, in place
                  of vLLM.'
                default: vllm
                type: string
                enum:
                - simulated
                - vllm
              gpus:
                description: NVIDIA GPUs for each Pod. Unless `args` sets it, the tensor-parallel size
                  is `gpus` times `nodes`, divided by the data, pipeline and prefill-context parallel
                  sizes in `args`.
                default: 1
                type: integer
                minimum: 0
                maximum: 64
              nodes:
                description: 'Pods for each replica: one leader, which serves requests, and its workers.'
                default: 1
                type: integer
                minimum: 1
                maximum: 64
              role:
                description: '`prefill` and `decode` fleets of one model transfer KV blocks to each other,
                  with NIXL.'
                default: both
                type: string
                enum:
                - both
                - decode
                - prefill
              kvOffload:
                description: Adds a KV cache tier in host memory, with the shared memory and the memory
                  that it needs.
                type: object
                required:
                - hostMemory
                properties:
                  hostMemory:
                    description: The host tier's size in each Pod. It must exceed the GPUs' KV cache,
                      which it repeats.
                    x-kubernetes-int-or-string: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|e[0-9]+)?$
                  peerTransfer:
                    description: Lets replicas pull KV blocks from each other's host tiers.
                    default: false
                    type: boolean
              args:
                description: Additional arguments for `vllm serve`.
                type: array
                items:
                  type: string
                  maxLength: 8192
                  x-kubernetes-validations:
                  - rule: '!self.matches(''^--(model|revision|host|port|kv.events.config|shutdown.timeout)([=.]|$)'')'
                    message: the operator sets this argument
                maxItems: 128
              env:
                description: Additional environment variables, such as `HF_TOKEN`.
                type: array
                items:
                  type: object
                  required:
                  - name
                  properties:
                    name:
                      description: The variable's name.
                      type: string
                      minLength: 1
                    value:
                      description: The variable's value.
                      type: string
                    valueFrom:
                      description: 'The value''s source, as in a Pod: `secretKeyRef`, for example.'
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
              resources:
                description: CPU, memory and other resources for each Pod. CPU, memory and disk have default
                  requests.
                type: object
                properties:
                  requests:
                    description: Resource requests, as in a container.
                    type: object
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                      pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|e[0-9]+)?$
                  limits:
                    description: Resource limits, as in a container.
                    type: object
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                      pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|e[0-9]+)?$
              modelCache:
                description: A volume source for downloaded models and compiled kernels, such as `persistentVolumeClaim`.
                  Without one, each Pod downloads to an `emptyDir`.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              sharedMemory:
                description: The size of `/dev/shm`, which vLLM's workers use to communicate, besides
                  the host tier.
                default: 8Gi
                x-kubernetes-int-or-string: true
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|e[0-9]+)?$
              podTemplate:
                description: Other Pod settings, such as `nodeSelector`, `tolerations`, `imagePullSecrets`.
                type: object
                properties:
                  metadata:
                    description: Added to each Pod's metadata. With `nodes` above 1, `$(GROUP)` is the
                      group's name.
                    type: object
                    properties:
                      labels:
                        description: Additional labels.
                        type: object
                        additionalProperties:
                          type: string
                      annotations:
                        description: Additional annotations.
                        type: object
                        additionalProperties:
                          type: string
                  spec:
                    description: Merged over each Pod's spec. Containers, volumes and the like merge by
                      name, mounts by path, and tolerations are appended. A volume's source or a probe's
                      handler replaces the operator's. The operator's container is `engine`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              loadSeconds:
                description: The timeout for downloading and loading the model, after which the engine
                  is restarted.
                default: 1800
                type: integer
                minimum: 10
                maximum: 86400
              handOverSeconds:
                description: The timeout for moving a draining replica's conversations to other replicas.
                default: 90
                type: integer
                minimum: 0
                maximum: 86400
              finishSeconds:
                description: The timeout for a replica's in-flight requests to finish, after the hand-over.
                default: 300
                type: integer
                minimum: 0
                maximum: 86400
              replicas:
                description: The desired replica count. `kubectl scale`, an HPA or KEDA may write it.
                default: 1
                type: integer
                minimum: 0
                maximum: 1000
              declaredReplicas:
                description: Copied to `replicas` whenever it changes. Helm and GitOps tools set this
                  one, so that they neither overwrite an autoscaler's count nor conflict with it.
                type: integer
                minimum: 0
                maximum: 1000
              autoscaling:
                description: Lets the operator choose `replicas`. It then reverts any other change to
                  that field.
                type: object
                required:
                - maxReplicas
                properties:
                  maxReplicas:
                    description: The maximum replica count.
                    type: integer
                    minimum: 1
                    maximum: 1000
                  minReplicas:
                    description: The minimum replica count. With 0, an idle fleet has no Pod, and a request
                      starts one.
                    default: 1
                    type: integer
                    minimum: 0
                    maximum: 1000
                  idleSeconds:
                    description: 'With `minReplicas: 0`, the time without a request after which the fleet
                      scales to zero.'
                    default: 300
                    type: integer
                    minimum: 10
                    maximum: 86400
                x-kubernetes-validations:
                - rule: self.minReplicas <= self.maxReplicas
                  message: minReplicas exceeds maxReplicas
              adapters:
                description: LoRA adapters, loaded and unloaded with no restart. The first starts a rollout.
                type: array
                items:
                  type: object
                  required:
                  - name
                  - source
                  properties:
                    name:
                      description: The name that clients give as `model`.
                      type: string
                      pattern: ^[A-Za-z0-9][!-~]*$
                      maxLength: 256
                    source:
                      description: A Hugging Face repository, or a path in the container.
                      type: string
                      pattern: ^[A-Za-z0-9/.][!-~]*$
                      maxLength: 512
                maxItems: 256
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              warmUpSeconds:
                description: The timeout for a ready replica to cache the hottest prefixes, after which
                  it serves.
                default: 60
                type: integer
                minimum: 0
                maximum: 86400
              scheduleSeconds:
                description: The timeout for scheduling all the Pods of a multi-node replica. It then
                  releases its GPUs, and is created again after the same time.
                default: 300
                type: integer
                minimum: 1
                maximum: 86400
              maxUnavailable:
                description: The maximum number of slots that a rollout may make unavailable.
                default: 1
                type: integer
                minimum: 1
                maximum: 1000
            x-kubernetes-validations:
            - rule: '!has(self.args) || self.gpus == 0 || self.args.exists(a, a.split(''='')[0] in [''--nnodes'',
                ''--data-parallel-size-local'', ''--data-parallel-rank'']) || has(self.resources) && has(self.resources.limits)
                && ''nvidia.com/gpu'' in self.resources.limits || [[[self.args.map(a, a.split(''='')[0]
                in [''--tensor-parallel-size'', ''--tensor_parallel_size'', ''-tp'']).lastIndexOf(true)].map(i,
                i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='') ? i : i + 1].find(''[0-9]{1,4}$'')))[0],
                [1, [self.args.map(a, a.split(''='')[0] in [''--data-parallel-size'', ''--data_parallel_size'',
                ''-dp'']).lastIndexOf(true)].map(i, i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='')
                ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].max() * [1, [self.args.map(a, a.split(''='')[0]
                in [''--pipeline-parallel-size'', ''--pipeline_parallel_size'', ''-pp'']).lastIndexOf(true)].map(i,
                i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='') ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].max()
                * [1, [self.args.map(a, a.split(''='')[0] in [''--prefill-context-parallel-size'', ''--prefill_context_parallel_size'',
                ''-pcp'']).lastIndexOf(true)].map(i, i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='')
                ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].max()]].all(s, s[0] == 0 ? self.gpus * self.nodes
                % s[1] == 0 : s[0] * s[1] <= self.gpus * self.nodes && s[0] * s[1] % self.nodes == 0)'
              messageExpression: '"the parallel sizes in args, tensor (%d) x data (%d) x pipeline (%d)
                x prefill context (%d), do not divide evenly over gpus (%d) x nodes (%d) = %d GPUs".format([dyn([1,
                [self.args.map(a, a.split(''='')[0] in [''--tensor-parallel-size'', ''--tensor_parallel_size'',
                ''-tp'']).lastIndexOf(true)].map(i, i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='')
                ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].max()), dyn([1, [self.args.map(a, a.split(''='')[0]
                in [''--data-parallel-size'', ''--data_parallel_size'', ''-dp'']).lastIndexOf(true)].map(i,
                i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='') ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].max()),
                dyn([1, [self.args.map(a, a.split(''='')[0] in [''--pipeline-parallel-size'', ''--pipeline_parallel_size'',
                ''-pp'']).lastIndexOf(true)].map(i, i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='')
                ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].max()), dyn([1, [self.args.map(a, a.split(''='')[0]
                in [''--prefill-context-parallel-size'', ''--prefill_context_parallel_size'', ''-pcp'']).lastIndexOf(true)].map(i,
                i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='') ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].max()),
                dyn(self.gpus), dyn(self.nodes), dyn(self.gpus * self.nodes)])'
            - rule: self.nodes == 1 || !has(self.args) || !self.args.exists(a, a.split('=')[0] in ['--nnodes',
                '-n', '--node-rank', '-r', '--master-addr', '--headless'])
              message: 'args: with nodes above 1, the operator sets --nnodes, -n, --node-rank, -r, --master-addr,
                --headless'
            - rule: '!has(self.kvOffload) || (type(self.kvOffload.hostMemory) == int ? quantity(''0'').add(int(self.kvOffload.hostMemory))
                : quantity(self.kvOffload.hostMemory)).compareTo(quantity(''1Mi'')) >= 0'
              message: 'kvOffload.hostMemory is below 1Mi: give it a unit, as in 192Gi'
            - rule: '!has(self.kvOffload) || !(has(self.resources) && has(self.resources.limits) && ''memory''
                in self.resources.limits) || (type(self.kvOffload.hostMemory) == int ? quantity(''0'').add(int(self.kvOffload.hostMemory))
                : quantity(self.kvOffload.hostMemory)).add((type(self.sharedMemory) == int ? quantity(''0'').add(int(self.sharedMemory))
                : quantity(self.sharedMemory))).compareTo((type(self.resources.limits[''memory'']) ==
                int ? quantity(''0'').add(int(self.resources.limits[''memory''])) : quantity(self.resources.limits[''memory''])))
                <= 0'
              messageExpression: '"kvOffload.hostMemory (%s) + sharedMemory (%s) exceeds resources.limits.memory
                (%s)".format([dyn(self.kvOffload.hostMemory), dyn(self.sharedMemory), dyn(self.resources.limits[''memory''])])'
            - rule: '!has(self.kvOffload) || !self.kvOffload.peerTransfer || self.nodes == 1'
              message: 'kvOffload.peerTransfer requires nodes: 1, since vLLM serves pulls from one node''s
                memory'
            - rule: '!has(self.kvOffload) || !has(self.args) || !self.args.exists(a, a.matches(''^--kv.(transfer|offload)''))'
              message: 'args: kvOffload replaces --kv-transfer-config and --kv-offloading-size'
            - rule: self.role == 'both' || !has(self.args) || !self.args.exists(a, a.split('=')[0].split('.')[0]
                in ['--kv-transfer-config', '--kv-offloading-size', '--kv_transfer_config', '--kv_offloading_size'])
              message: 'args: role sets --kv-transfer-config, and --kv-offloading-size would overwrite
                it. For a host tier, use kvOffload'
            - rule: 'self.role == ''both'' || !has(self.args) || self.role != ''decode'' || [self.args.map(a,
                a.split(''='')[0] in [''--pipeline-parallel-size'', ''--pipeline_parallel_size'', ''-pp'']).lastIndexOf(true)].map(i,
                i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='') ? i : i + 1].find(''[0-9]{1,4}$'')))[0]
                <= 1 && [self.args.map(a, a.split(''='')[0] in [''--prefill-context-parallel-size'', ''--prefill_context_parallel_size'',
                ''-pcp'']).lastIndexOf(true)].map(i, i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='')
                ? i : i + 1].find(''[0-9]{1,4}$'')))[0] <= 1'
              message: 'role: decode requires pipeline and prefill-context parallel sizes of 1 in args,
                since vLLM''s NIXL connector supports larger ones only for prefill'
            - rule: 'self.role == ''both'' || !has(self.args) || !has(self.kvOffload) || !self.kvOffload.peerTransfer
                || [self.args.map(a, a.split(''='')[0] in [''--data-parallel-size'', ''--data_parallel_size'',
                ''-dp'']).lastIndexOf(true)].map(i, i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='')
                ? i : i + 1].find(''[0-9]{1,4}$'')))[0] <= 1'
              message: 'role with kvOffload.peerTransfer requires a data-parallel size of 1 in args: vLLM
                would leave each rank''s host tier in /dev/shm after a crash'
            - rule: '!has(self.adapters) || size(self.adapters) == 0 || self.adapters.all(adapter, adapter.name
                != self.model)'
              message: 'adapters: an adapter''s name equals model'
            - rule: '!has(self.adapters) || size(self.adapters) == 0 || !has(self.args) || [[self.args.map(a,
                a.split(''='')[0] in [''--api-server-count'', ''--api_server_count'', ''-asc'']).lastIndexOf(true)].map(i,
                i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='') ? i : i + 1].find(''[0-9]{1,4}$'')))[0]].map(n,
                n > 0 ? n : [self.args.map(a, a.split(''='')[0] in [''--data-parallel-size'', ''--data_parallel_size'',
                ''-dp'']).lastIndexOf(true)].map(i, i < 0 ? 0 : int(''0'' + self.args[self.args[i].contains(''='')
                ? i : i + 1].find(''[0-9]{1,4}$'')))[0])[0] <= 1'
              message: adapters requires --api-server-count=1 in args, since vLLM loads adapters at run
                time only with one API server. Its default is the data-parallel size
            - rule: '!has(self.adapters) || size(self.adapters) == 0 || !has(self.args) || !self.args.exists(a,
                a.split(''='')[0] in [''--lora-modules'', ''--lora_modules'', ''--no-enable-lora''])'
              message: 'args: adapters replaces --lora-modules, and excludes --no-enable-lora'
          status:
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                default: 0
                type: integer
              slots:
                description: The Pods' names, which are their keys on the hash ring. A replacement keeps
                  the name.
                type: array
                items:
                  type: string
              replicas:
                description: Pods in those slots.
                default: 0
                type: integer
              servingReplicas:
                description: Pods that are ready and accept new conversations.
                default: 0
                type: integer
              updatedReplicas:
                description: Pods in those slots that run the current spec.
                default: 0
                type: integer
              drainingReplicas:
                description: Pods that are being removed.
                default: 0
                type: integer
              selector:
                description: Selects the fleet's Pods, for an HPA.
                type: string
              servedNames:
                description: The base model's names, which routers list while the fleet is scaled to zero.
                type: array
                items:
                  type: string
              conditions:
                description: '`Ready`, `Progressing` and `Degraded`, and where they apply, `Autoscaling`,
                  `AdaptersLoaded`, `Supported`, `Reconciling` and `Stalled`.'
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  properties:
                    type:
                      description: The type of the condition.
                      type: string
                    status:
                      description: '`True`, `False` or `Unknown`.'
                      type: string
                    reason:
                      description: The cause of the last transition, in CamelCase.
                      type: string
                    message:
                      description: A description of the last transition.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                      format: date-time
