"""Runs under vLLM's own Python: builds its config from each Pod's arguments, with no model.

Arguments: a JSON list of argument lists, and the output file for what vLLM made of each.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import validate_extra_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser

# It looks for CPU kernels, which the official wheel lacks and the config does not use.
CpuPlatform.check_and_update_config = lambda *_: None
parser = make_arg_parser(FlexibleArgumentParser())


def describe_config(arguments):
    args = parser.parse_args(arguments)
    args.model = args.model_tag
    validate_parsed_serve_args(args)
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(headless=args.headless)
    connectors = [config.kv_transfer_config] if config.kv_transfer_config else []
    if connectors and connectors[0].kv_connector == "MultiConnector":
        children = MultiConnector._get_connector_classes_and_configs(config)
        connectors = [child.kv_transfer_config for _, child in children]
    for connector in connectors:
        if connector.kv_connector == "OffloadingConnector":
            validate_extra_config(SimpleNamespace(extra_config=connector.kv_connector_extra_config))
    parallel = config.parallel_config
    return {
        "local_gpus": parallel.local_world_size * parallel.data_parallel_size_local,
        "node_rank": parallel.node_rank,
        "headless": args.headless,
        "connectors": [connector.kv_connector for connector in connectors],
        "has_lora": config.lora_config is not None,
    }


Path(sys.argv[2]).write_text(json.dumps(list(map(describe_config, json.loads(sys.argv[1])))))
