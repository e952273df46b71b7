"""`warmfleet serve`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from warmfleet.cli import FiniteFloatRange

if TYPE_CHECKING:
    from warmfleet.fleet.endpoint import Endpoint

_FILE = click.Path(dir_okay=False, path_type=Path)
_PORT = click.IntRange(0, 65535)
_SLO_SECONDS = FiniteFloatRange(0, 86_400, min_open=True)


@click.command()
@click.option(
    "--replica",
    "urls",
    metavar="URL",
    multiple=True,
    help="A vLLM server. Repeatable. In a split fleet, end it with ?role=prefill or ?role=decode.",
)
@click.option("--config", type=_FILE, help="Tenants, models and limits, in YAML. Reloads live.")
@click.option(
    "--slo-ttft",
    type=_SLO_SECONDS,
    metavar="SECONDS",
    help="TTFT SLO, where the config sets none.  [default: from the engine's speed, at least 2]",
)
@click.option(
    "--slo-tpot",
    type=_SLO_SECONDS,
    metavar="SECONDS",
    help="TPOT SLO, where the config sets none.  [default: from the engine's speed, at least 0.05]",
)
@click.option("--host", default="127.0.0.1", help="Bind address for clients; empty for all.")
@click.option("--port", type=_PORT, default=8000, help="Port for clients.")
@click.option(
    "--admin-host",
    default="127.0.0.1",
    help="Bind address of the admin port, which needs no key to read; empty for all.",
)
@click.option("--admin-port", type=_PORT, default=9090, help="Dashboard, metrics and probes.")
@click.option("--selector", metavar="LABELS", help="Discover replicas by Kubernetes Pod label.")
@click.option("--namespace", help="Namespace of the Pods and the Secret.  [default: the router's]")
@click.option("--replica-port", type=_PORT, help="vLLM's port, for Pods that declare none.")
@click.option(
    "--watch-fleets", is_flag=True, help="Read the namespace's VLLMFleets, for scale to zero."
)
@click.option("--config-secret", metavar="NAME", help="Read the config from this Secret.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Number of processes.")
@click.option("--peer", "peers", metavar="URL", multiple=True, help="A peer router's admin URL.")
@click.option("--peer-selector", metavar="LABELS", help="Discover peer routers by Pod label.")
@click.option("--picker-host", help="Bind address of the picker.  [default: --admin-host]")
@click.option("--picker-port", type=_PORT, help="Serve the Envoy endpoint picker on this port.")
@click.option("--picker-health-port", type=_PORT, default=9003, help="The picker's health port.")
@click.option(
    "--picker-tls-directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Serve the picker over TLS, with this directory's tls.crt and tls.key.",
)
@click.option("--request-log", type=_FILE, help="Write a JSON line for each request; - is stdout.")
@click.option("--record-trace", "trace", type=_FILE, help="Record a text-free trace to replay.")
@click.option(
    "--shutdown-grace",
    type=FiniteFloatRange(0),
    default=5.0,
    metavar="SECONDS",
    help="How long to accept new requests after SIGTERM.",
)
def serve(
    urls: tuple[str, ...], peers: tuple[str, ...], workers: int, shutdown_grace: float, **flags: Any
) -> None:
    """Route requests to vLLM replicas by cached prefix and load.

    \b
    WARMFLEET_SALT_SECRET  the secret for cache salts; generated and saved if unset
    WARMFLEET_ENGINE_KEY   vLLM's --api-key
    WARMFLEET_ADMIN_KEY    allows changes through the admin port
    WARMFLEET_VALKEY_URL   where routers share rate limits and the response cache
    """
    if bool(urls) == bool(flags["selector"]):
        raise click.UsageError("Name the replicas with either --replica or --selector.")
    if flags["watch_fleets"] and not flags["selector"]:
        raise click.UsageError("--watch-fleets needs --selector, to discover the fleets' Pods.")
    if flags["config"] and flags["config_secret"]:
        raise click.UsageError("Give either --config or --config-secret.")
    if flags["trace"] and workers > 1:
        raise click.UsageError("--record-trace needs --workers 1: block ids are per process.")
    if flags["picker_port"] is not None and not find_spec("grpc"):
        raise click.UsageError("--picker-port needs: pip install 'warmfleet[picker]'")

    from warmfleet.app.options import RouterOptions
    from warmfleet.app.process import STARTUP_ERRORS, serve_until_stopped
    from warmfleet.tenants.secret import load_secret

    try:
        options = RouterOptions(
            replicas=_parse_urls(urls, "--replica"),
            peers=_parse_urls(peers, "--peer"),
            secret=load_secret(),
            engine_key=_read_secret("ENGINE_KEY"),
            admin_key=_read_secret("ADMIN_KEY"),
            valkey_url=_read_secret("VALKEY_URL"),
            **flags,
        )
        serve_until_stopped(options, workers, shutdown_grace)
    except STARTUP_ERRORS as error:
        raise click.ClickException(str(error)) from None


def _read_secret(name: str) -> str:
    """Secrets have no flags, because any local user can read a command line."""
    return os.environ.get(f"WARMFLEET_{name}", "").strip()


def _parse_urls(urls: tuple[str, ...], option: str) -> list[Endpoint]:
    from warmfleet.fleet.endpoint import parse_endpoints

    try:
        return parse_endpoints(urls)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from None
