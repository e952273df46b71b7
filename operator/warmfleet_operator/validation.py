"""The CEL rules that relate a spec's fields, which the API server evaluates at each apply.

The API server rejects a CRD whose rules could be too costly, and prices a regular expression by
the longest `args` that the schema allows. So most of these rules compare strings instead.
"""

import json

from warmfleet_operator.parallelism import (
    API_SERVER_FLAGS,
    CONTEXT_FLAGS,
    DATA_FLAGS,
    NON_TENSOR_FLAGS,
    PIPELINE_FLAGS,
    TENSOR_FLAGS,
    FlagNames,
)

type Rule = dict[str, str]

_EXTERNAL_RANK_FLAGS = ("--nnodes", "--data-parallel-size-local", "--data-parallel-rank")
"""With these, some ranks run outside the fleet, so the sizes need not fit its GPUs."""
_LAUNCHER_FLAGS = ("--nnodes", "-n", "--node-rank", "-r", "--master-addr", "--headless")


def build_spec_rules() -> list[Rule]:
    return [
        *_build_parallelism_rules(),
        *_build_kv_offload_rules(),
        *_build_role_rules(),
        *_build_adapter_rules(),
    ]


def _build_parallelism_rules() -> list[Rule]:
    tensor = _format_size(TENSOR_FLAGS)
    others = [f"[1, {_format_size(names)}].max()" for names in NON_TENSOR_FLAGS]
    total = "self.gpus * self.nodes"
    is_exempt = (
        f"!has(self.args) || self.gpus == 0 || {_format_has_flag(_EXTERNAL_RANK_FLAGS)}"
        f" || {_format_has_limit('nvidia.com/gpu')}"
    )
    fits = (
        f"s[0] == 0 ? {total} % s[1] == 0 : s[0] * s[1] <= {total} && s[0] * s[1] % self.nodes == 0"
    )
    return [
        {
            "rule": f"{is_exempt} || [[{tensor}, {' * '.join(others)}]].all(s, {fits})",
            "messageExpression": _format_message(
                "the parallel sizes in args, tensor (%d) x data (%d) x pipeline (%d) x"
                " prefill context (%d), do not divide evenly over gpus (%d) x nodes (%d) = %d GPUs",
                *(f"[1, {tensor}].max()", *others, "self.gpus", "self.nodes", total),
            ),
        },
        {
            "rule": f"self.nodes == 1 || !has(self.args) || !{_format_has_flag(_LAUNCHER_FLAGS)}",
            "message": f"args: with nodes above 1, the operator sets {', '.join(_LAUNCHER_FLAGS)}",
        },
    ]


def _build_kv_offload_rules() -> list[Rule]:
    fields = "self.kvOffload.hostMemory", "self.sharedMemory", "self.resources.limits['memory']"
    tier, shared, limit = map(_format_quantity, fields)
    rules = [
        {
            "rule": f"{tier}.compareTo(quantity('1Mi')) >= 0",
            "message": "kvOffload.hostMemory is below 1Mi: give it a unit, as in 192Gi",
        },
        {
            "rule": f"!({_format_has_limit('memory')})"
            f" || {tier}.add({shared}).compareTo({limit}) <= 0",
            "messageExpression": _format_message(
                "kvOffload.hostMemory (%s) + sharedMemory (%s) exceeds"
                " resources.limits.memory (%s)",
                *fields,
            ),
        },
        {
            "rule": "!self.kvOffload.peerTransfer || self.nodes == 1",
            "message": "kvOffload.peerTransfer requires nodes: 1, since vLLM serves pulls from"
            " one node's memory",
        },
        {
            "rule": "!has(self.args)"
            " || !self.args.exists(a, a.matches('^--kv.(transfer|offload)'))",
            "message": "args: kvOffload replaces --kv-transfer-config and --kv-offloading-size",
        },
    ]
    return [rule | {"rule": f"!has(self.kvOffload) || {rule['rule']}"} for rule in rules]


def _build_role_rules() -> list[Rule]:
    flags = ["--kv-transfer-config", "--kv-offloading-size"]
    flags += [f"--{flag[2:].replace('-', '_')}" for flag in flags]
    pipeline, context, data = map(_format_size, (PIPELINE_FLAGS, CONTEXT_FLAGS, DATA_FLAGS))
    rules = [
        {
            "rule": f"!self.args.exists(a, a.split('=')[0].split('.')[0] in {flags})",
            "message": "args: role sets --kv-transfer-config, and --kv-offloading-size would"
            " overwrite it. For a host tier, use kvOffload",
        },
        {
            "rule": f"self.role != 'decode' || {pipeline} <= 1 && {context} <= 1",
            "message": "role: decode requires pipeline and prefill-context parallel sizes of 1 in"
            " args, since vLLM's NIXL connector supports larger ones only for prefill",
        },
        {
            "rule": f"!has(self.kvOffload) || !self.kvOffload.peerTransfer || {data} <= 1",
            "message": "role with kvOffload.peerTransfer requires a data-parallel size of 1 in"
            " args: vLLM would leave each rank's host tier in /dev/shm after a crash",
        },
    ]
    is_exempt = "self.role == 'both' || !has(self.args)"
    return [rule | {"rule": f"{is_exempt} || {rule['rule']}"} for rule in rules]


def _build_adapter_rules() -> list[Rule]:
    servers = (
        f"[{_format_size(API_SERVER_FLAGS)}].map(n, n > 0 ? n : {_format_size(DATA_FLAGS)})[0]"
    )
    rules = [
        {
            "rule": "self.adapters.all(adapter, adapter.name != self.model)",
            "message": "adapters: an adapter's name equals model",
        },
        {
            "rule": f"!has(self.args) || {servers} <= 1",
            "message": "adapters requires --api-server-count=1 in args, since vLLM loads adapters"
            " at run time only with one API server. Its default is the data-parallel size",
        },
        {
            "rule": "!has(self.args)"
            f" || !{_format_has_flag(('--lora-modules', '--lora_modules', '--no-enable-lora'))}",
            "message": "args: adapters replaces --lora-modules, and excludes --no-enable-lora",
        },
    ]
    is_exempt = "!has(self.adapters) || size(self.adapters) == 0"
    return [rule | {"rule": f"{is_exempt} || {rule['rule']}"} for rule in rules]


def _format_is_flag(names: FlagNames) -> str:
    return f"a.split('=')[0] in {list(names)}"


def _format_has_flag(names: FlagNames) -> str:
    return f"self.args.exists(a, {_format_is_flag(names)})"


def _format_size(names: FlagNames) -> str:
    """The number that `get_flag_value` finds in `args`, or 0."""
    index = f"self.args.map(a, {_format_is_flag(names)}).lastIndexOf(true)"
    digits = "self.args[self.args[i].contains('=') ? i : i + 1].find('[0-9]{1,4}$')"
    return f"[{index}].map(i, i < 0 ? 0 : int('0' + {digits}))[0]"


def _format_has_limit(resource: str) -> str:
    limits = "self.resources.limits"
    return f"has(self.resources) && has({limits}) && '{resource}' in {limits}"


def _format_quantity(field: str) -> str:
    return f"(type({field}) == int ? quantity('0').add(int({field})) : quantity({field}))"


def _format_message(template: str, *expressions: str) -> str:
    return f"{json.dumps(template)}.format([{', '.join(f'dyn({each})' for each in expressions)}])"
