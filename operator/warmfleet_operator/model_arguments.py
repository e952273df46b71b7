"""A model's served names, and the vLLM arguments for its adapters and its prefix cache."""

import re

from warmfleet_operator.compatibility import parse_image_version
from warmfleet_operator.spec import EngineSpec, VLLMFleetSpec

_RETENTION_TOKENS = 1024
"""gpt-oss's window is 128 tokens, so a checkpoint at this interval takes an eighth more cache."""
_MIN_VLLM_VERSION = (0, 36)
_GPT_OSS_MODELS = ("openai/gpt-oss-20b", "openai/gpt-oss-120b")
_LORA_COUNT_ARGUMENT = re.compile(r"--max.(?:cpu.)?loras")
_CACHE_ARGUMENT = re.compile(
    r"--(?:config|block.size|prefix.cache|kv.transfer|kv.offloading|hf.overrides|model.impl"
    r"|disable.hybrid|disable.sliding|spec)"
)


def get_served_names(spec: EngineSpec) -> list[str]:
    """The values of the last `--served-model-name`, or else `model`."""
    names, is_in_values = [spec.model], False
    for argument in spec.args:
        flag, separator, value = argument.partition("=")
        if flag.replace("_", "-") == "--served-model-name":
            names, is_in_values = [value] if separator else [], True
        elif is_in_values := is_in_values and not argument.startswith("-"):
            names.append(argument)
    return names or [spec.model]


def build_lora_arguments(spec: VLLMFleetSpec) -> list[str]:
    """They do not depend on the number of adapters, which changes without a restart.

    By default vLLM holds one adapter, and stalls to read the files whenever it needs another.
    """
    if not spec.adapters:
        return []
    if any(map(_LORA_COUNT_ARGUMENT.match, spec.args)):
        return ["--enable-lora"]
    return ["--enable-lora", "--max-loras", "4", "--max-cpu-loras", "32"]


def build_model_arguments(spec: EngineSpec) -> list[str]:
    """Returns none unless vLLM is sure to accept them, since they apply without a rollout.

    vLLM exits on a retention interval if it has no sliding-window cache group, which a KV
    connector can cause, or if the block size does not divide the interval.
    """
    version = parse_image_version(spec.image)
    is_gpt_oss = spec.engine == "vllm" and spec.model in _GPT_OSS_MODELS
    if not (is_gpt_oss and version and version >= _MIN_VLLM_VERSION):
        return []
    # For the `/render` routes: `/tokenize` cannot express every Responses request in Harmony.
    arguments = ["--enable-scale-out"]
    if (
        spec.gpus
        and not spec.kv_offload
        and spec.role == "both"
        and not any(map(_CACHE_ARGUMENT.match, spec.args))
    ):
        arguments += "--prefix-cache-retention-interval", str(_RETENTION_TOKENS)
    return arguments
