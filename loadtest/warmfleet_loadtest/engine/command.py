"""`warmfleet engine`. Options shared with vLLM have vLLM's names, so one Pod spec runs either."""

import signal
import sys
import time
from pathlib import Path
from typing import Any

import click

from warmfleet.cli import FiniteFloatRange

_NON_NEGATIVE = FiniteFloatRange(0, 3600)
_VLLM_P2P_PORT = 5710
_VLLM_ONLY: dict[str, Any] = {"hidden": True, "expose_value": False}


@click.command()
@click.argument("model", default="simulated")
@click.option("--replicas", type=click.IntRange(1, 256), default=1, help="On consecutive ports.")
@click.option("--host", default="127.0.0.1", help="The IP address to listen on.")
@click.option("--port", type=click.IntRange(0, 65000), default=8100, help="0 selects free ports.")
@click.option(
    "--profile",
    metavar="PRESET|FILE",
    help="Capacity and step times: a preset such as 70b-h100-tp4, or a YAML or JSON file. "
    "The default is an 8B model on an H100.",
)
@click.option(
    "--tokenizer",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A directory with a real model's tokenizer and chat template. The default is built in.",
)
@click.option(
    "--time-scale", type=_NON_NEGATIVE, default=1.0, help="Multiplies step and transfer times."
)
@click.option(
    "--data-parallel-size", type=click.IntRange(1, 64), default=1, help="Ranks per replica."
)
@click.option(
    "--api-server-count",
    type=click.IntRange(min=1),
    show_default="--data-parallel-size",
    help="Above 1, /metrics has no process_start_time_seconds, as in vLLM.",
)
@click.option(
    "--served-model-name", "served_names", multiple=True, help="Replaces MODEL. Repeatable."
)
@click.option(
    "--max-num-queued-reqs",
    type=click.IntRange(min=0),
    help="Reject with 503 above this many running plus waiting sequences.",
)
@click.option("--adapter", "adapters", multiple=True, help="A LoRA adapter's name. Repeatable.")
@click.option("--enable-lora", is_flag=True, help="Accept adapters that are loaded at run time.")
@click.option(
    "--allow-runtime-lora-updating",
    is_flag=True,
    envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    show_envvar=True,
    help="Serve /v1/load_lora_adapter and /v1/unload_lora_adapter.",
)
@click.option("--max-loras", **_VLLM_ONLY)
@click.option("--max-cpu-loras", **_VLLM_ONLY)
@click.option("--max-lora-rank", **_VLLM_ONLY)
@click.option("--api-key", envvar="VLLM_API_KEY", show_envvar=True, help="Required under /v1.")
@click.option(
    "--kv-events-config",
    metavar="JSON",
    default='{"enable_kv_cache_events": true, "endpoint": "tcp://*:0"}',
    help="As in vLLM. {} turns events off.",
)
@click.option(
    "--p2p-port",
    type=click.IntRange(0, 65000),
    envvar="VLLM_P2P_SIDE_CHANNEL_PORT",
    show_envvar=True,
    show_default=f"{_VLLM_P2P_PORT}, or 0 with --port 0",
    help="The first rank's port for pulls, if the profile has them. 0 selects free ports.",
)
@click.option("--whole-digests", is_flag=True, help="Publish hashes as bytes, not as integers.")
@click.option("--self-describing-events", is_flag=True, help="Put tokens in host tier events.")
@click.option("--load-seconds", type=_NON_NEGATIVE, default=0, help="Startup delay.")
@click.option(
    "--shutdown-timeout",
    type=_NON_NEGATIVE,
    default=0,
    help="Seconds to drain running requests after SIGTERM.",
)
@click.option("--disable-access-log-for-endpoints", **_VLLM_ONLY)
@click.option("--kv-transfer-config", **_VLLM_ONLY)
@click.option("--revision", **_VLLM_ONLY)
@click.option("--tensor-parallel-size", **_VLLM_ONLY)
@click.option("--pipeline-parallel-size", **_VLLM_ONLY)
@click.option("--nnodes", **_VLLM_ONLY)
@click.option("--node-rank", **_VLLM_ONLY)
@click.option("--master-addr", **_VLLM_ONLY)
@click.option("--headless", is_flag=True, help="Only wait for a signal, as a multi-node worker.")
@click.option("--enable-prompt-tokens-details", is_flag=True, **_VLLM_ONLY)
def engine(
    model: str,
    replicas: int,
    host: str,
    port: int,
    profile: str | None,
    tokenizer: Path | None,
    time_scale: float,
    data_parallel_size: int,
    api_server_count: int | None,
    served_names: tuple[str, ...],
    kv_events_config: str,
    p2p_port: int | None,
    headless: bool,
    load_seconds: float,
    shutdown_timeout: float,
    **config_fields: Any,
) -> None:
    """Run simulated vLLM replicas that serve MODEL, and print their URLs. Needs no GPU."""
    if headless:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pause()
    import msgspec
    import uvloop

    from warmfleet.prompts.model_files import ModelFilesError
    from warmfleet_loadtest.engine.config import MODEL_DIRECTORY, EngineConfig
    from warmfleet_loadtest.engine.presets import load_profile
    from warmfleet_loadtest.engine.process import KVEventsConfig, run_replicas, wait_for_signal

    try:
        engine_profile = load_profile(profile)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--profile") from None
    try:
        events = msgspec.json.decode(kv_events_config, type=KVEventsConfig)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--kv-events-config") from None
    config = EngineConfig(
        model=served_names[0] if served_names else model,
        model_aliases=served_names[1:],
        profile=engine_profile.scale_step_times(time_scale),
        tokenizer=tokenizer or MODEL_DIRECTORY,
        ranks=data_parallel_size,
        kv_events=events.enable_kv_cache_events,
        replay_batches=events.buffer_steps,
        process_metrics=(api_server_count or data_parallel_size) == 1,
        **config_fields,
    )

    first_p2p_port = (port and _VLLM_P2P_PORT) if p2p_port is None else p2p_port

    async def serve() -> None:
        async with run_replicas(
            config, replicas, host, port, events.iter_ports(), shutdown_timeout, first_p2p_port
        ) as started:
            for replica in started:
                click.echo(replica.url)
            await wait_for_signal()

    time.sleep(load_seconds)
    try:
        uvloop.run(serve())
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}: {error.strerror}") from None
    except ModelFilesError as error:
        raise click.BadParameter(str(error), param_hint="--tokenizer") from None
