"""Runs vLLM's render server for each PORT=MODEL[,FLAG...] argument, in .tools/vllm-oracle.

Importing vLLM takes longer than all the rest, so it is done once and the servers are forked.
"""

import multiprocessing
import os
import sys
from multiprocessing.connection import wait

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import vllm.entrypoints.launchers.render.entry
import vllm.model_executor.layers.quantization.mxfp4  # noqa: F401
from vllm.entrypoints.cli.main import main
from vllm.platforms.cpu import CpuPlatform

# It looks for CPU kernels, which the official wheel lacks and rendering does not use.
CpuPlatform.check_and_update_config = lambda *_: None


def run_render_server(port, arguments):
    model, *flags = arguments.split(",")
    sys.argv = [
        *("vllm", "launch", "render", model, "--served-model-name=smol"),
        *("--host=127.0.0.1", f"--port={port}", "--max-model-len=8192"),
        *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
        "--trust-request-chat-template",
        *flags,
    ]
    main()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    servers = [
        fork.Process(target=run_render_server, args=pair.split("=", 1)) for pair in sys.argv[1:]
    ]
    for server in servers:
        server.start()
    wait([server.sentinel for server in servers])
    os._exit(1)
