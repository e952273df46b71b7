"""A replica's parallel sizes, from its GPUs, its nodes and `args`. `validation` has the limits."""

import math
from collections.abc import Sequence

from warmfleet_operator.spec import EngineSpec

type FlagNames = tuple[str, ...]

TENSOR_FLAGS = ("--tensor-parallel-size", "--tensor_parallel_size", "-tp")
DATA_FLAGS = ("--data-parallel-size", "--data_parallel_size", "-dp")
LOCAL_DATA_FLAGS = ("--data-parallel-size-local", "--data_parallel_size_local", "-dpl")
DATA_RANK_FLAGS = ("--data-parallel-rank", "--data_parallel_rank", "-dpn")
NODE_COUNT_FLAGS = ("--nnodes", "-n")
PIPELINE_FLAGS = ("--pipeline-parallel-size", "--pipeline_parallel_size", "-pp")
CONTEXT_FLAGS = ("--prefill-context-parallel-size", "--prefill_context_parallel_size", "-pcp")
API_SERVER_FLAGS = ("--api-server-count", "--api_server_count", "-asc")
NON_TENSOR_FLAGS = (DATA_FLAGS, PIPELINE_FLAGS, CONTEXT_FLAGS)
"""The sizes that multiply the GPU count. Expert and decode-context parallelism reuse GPUs."""


def get_flag_value(args: Sequence[str], names: FlagNames) -> str | None:
    """The value of the last `--flag value` or `--flag=value`, as argparse selects it."""
    result = None
    for argument, following in zip(args, [*args, ""][1:], strict=True):
        name, separator, value = argument.partition("=")
        if name in names:
            result = value if separator else following
    return result


def get_parallel_size(args: Sequence[str], names: FlagNames) -> int:
    """1 if the flag is absent, or if its value is not a number, as in `$(VARIABLE)`."""
    value = get_flag_value(args, names) or ""
    return max(1, int(value)) if value.isdecimal() else 1


def get_node_count(spec: EngineSpec) -> int:
    """With `nodes: 1`, `args` can make the Pod one node of a launcher outside the fleet."""
    return spec.nodes * get_parallel_size(spec.args, NODE_COUNT_FLAGS)


def get_data_rank_count(spec: EngineSpec) -> int:
    """The data-parallel ranks on those nodes. `args` can leave the others to another fleet."""
    if get_flag_value(spec.args, DATA_RANK_FLAGS) is not None:
        return 1
    size = get_parallel_size(spec.args, DATA_FLAGS)
    if get_flag_value(spec.args, LOCAL_DATA_FLAGS) is None:
        return size
    return min(size, get_parallel_size(spec.args, LOCAL_DATA_FLAGS) * get_node_count(spec))


def build_tensor_parallel_arguments(spec: EngineSpec) -> list[str]:
    """Assigns to tensor parallelism the GPUs that the other sizes leave, unless `args` sets it."""
    sizes = (get_parallel_size(spec.args, names) for names in (PIPELINE_FLAGS, CONTEXT_FLAGS))
    gpu_count = spec.gpus * get_node_count(spec) or spec.nodes
    size = gpu_count // math.prod(sizes, start=get_data_rank_count(spec))
    if size > 1 and get_flag_value(spec.args, TENSOR_FLAGS) is None:
        return ["--tensor-parallel-size", str(size)]
    return []
