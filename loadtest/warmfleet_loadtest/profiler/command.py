"""`warmfleet profile`."""

import asyncio
import os
from functools import partial
from pathlib import Path

import click

from warmfleet.cli import FiniteFloatRange
from warmfleet_loadtest.client.command import parse_api_key, parse_url


@click.command()
@click.option("--url", required=True, type=parse_url, metavar="URL", help="One idle vLLM server.")
@click.option(
    "--api-key",
    type=parse_api_key,
    metavar="KEY",
    envvar="WARMFLEET_ENGINE_KEY",
    show_envvar=True,
    help="vLLM's --api-key.",
)
@click.option(
    "--batch-seconds",
    default=10.0,
    type=FiniteFloatRange(0, 3600, min_open=True),
    help="Prompts and batches stop doubling at about this duration.",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="The file for the profile.  [default: standard output]",
)
def profile(*, url: str, api_key: str | None, batch_seconds: float, out: Path | None) -> None:
    """Measure a vLLM server, and write its engine profile for `simulate` and `engine`.

    It takes a few minutes, and evicts the server's prefix cache.
    """
    from warmfleet_loadtest.profiler.client import ProfilingError
    from warmfleet_loadtest.profiler.run import profile_engine

    if out and not (out.exists() or (out.parent.is_dir() and os.access(out.parent, os.W_OK))):
        raise click.BadParameter(f"{out.parent} is not a writable directory.", param_hint="'--out'")
    report = partial(click.echo, err=True)
    try:
        result = asyncio.run(profile_engine(url, api_key, batch_seconds, report))
    except ProfilingError as error:
        raise click.ClickException(str(error)) from None
    text = result.format_profile()
    report(f"\n{result.format_samples()}\n")
    click.echo(text, nl=False, err=out is not None)
    if out:
        try:
            out.write_text(text)
        except OSError as error:
            raise click.FileError(str(out), error.strerror) from None
