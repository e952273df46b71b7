"""`warmfleet operator`, and the two subcommands that the chart's hooks run."""

import logging
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from warmfleet.clients.kubernetes.api import KubernetesClient

_namespace_option = click.option(
    "--namespace", show_default="the Pod's own, or the kubeconfig's", help="Kubernetes namespace."
)


@click.group(invoke_without_command=True)
@_namespace_option
@click.option(
    "--router-selector",
    default="app.kubernetes.io/name=warmfleet,app.kubernetes.io/component=router",
    metavar="LABELS",
    help="Label selector for the router Pods. /status is polled on their port named admin.",
)
@click.option(
    "--metrics-host",
    show_default="every address of the cluster's primary IP family",
    help="The address that --metrics-port binds to.",
)
@click.option(
    "--metrics-port", type=click.IntRange(1, 65535), help="Serve Prometheus metrics on this port."
)
@click.pass_context
def operator(
    context: click.Context,
    namespace: str | None,
    router_selector: str,
    metrics_host: str | None,
    metrics_port: int | None,
) -> None:
    """Reconcile the VLLMFleets of a namespace.

    WARMFLEET_ENGINE_KEY is vLLM's --api-key, which loading an adapter requires.
    """
    if context.invoked_subcommand is None:
        from warmfleet_operator.controller import run_operator
        from warmfleet_operator.metrics import start_metrics_server

        try:
            if metrics_port:
                start_metrics_server(metrics_host, metrics_port)
        except OSError as error:
            raise click.ClickException(f"--metrics-port={metrics_port}: {error}") from error
        engine_key = os.environ.get("WARMFLEET_ENGINE_KEY", "").strip()
        _run_with_client(namespace, lambda api: run_operator(api, router_selector, engine_key))


@operator.command()
def apply_crd() -> None:
    """Install or upgrade the VLLMFleet CRD."""
    from warmfleet_operator import hooks

    _run_with_client(None, hooks.apply_crd)


@operator.command()
@_namespace_option
@click.argument("name")
@click.argument("keys", nargs=-1, required=True)
def make_secret(namespace: str | None, name: str, keys: tuple[str, ...]) -> None:
    """Generate a random value for each of KEYS that Secret NAME lacks."""
    from warmfleet_operator import hooks

    _run_with_client(namespace, lambda api: hooks.make_secret(api, name, keys))


def _run_with_client(
    namespace: str | None, action: Callable[[KubernetesClient], Awaitable[None]]
) -> None:
    import asyncio
    import signal

    from warmfleet.clients.kubernetes.api import KubernetesApiError, connect

    async def main() -> None:
        async with connect(namespace) as api:
            task = asyncio.ensure_future(action(api))
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        asyncio.run(main())
    except (KubernetesApiError, OSError) as error:
        raise click.ClickException(str(error)) from error
