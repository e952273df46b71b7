"""`warmfleet loadtest`."""

import re
import time
from pathlib import Path
from urllib.parse import urlsplit

import click

from warmfleet.cli import FiniteFloatRange
from warmfleet.config.prices import Prices
from warmfleet_loadtest.results import Slo
from warmfleet_loadtest.sweep import Sweep
from warmfleet_loadtest.workloads.generator import TENANTS
from warmfleet_loadtest.workloads.options import POSITIVE, add_workload_options
from warmfleet_loadtest.workloads.workload import Workload

_FRACTION = FiniteFloatRange(0, 1)


def parse_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{text} is not a URL such as http://127.0.0.1:8000")
    if parts.username is not None:
        raise ValueError("the URL must not contain credentials; use --api-key")
    return text


def parse_api_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("an API key must be printable ASCII, with no spaces")
    return text


def _parse_tenant_key(text: str) -> tuple[str, str]:
    tenant, separator, key = text.partition("=")
    if not separator:
        raise ValueError("expected TENANT=KEY")
    return tenant, parse_api_key(key)


@click.command()
@click.option("--url", required=True, type=parse_url, metavar="URL", help="The server under test.")
@add_workload_options
@click.option("--model", help="[default: the first that the server lists]")
@click.option(
    "--api-key",
    type=parse_api_key,
    metavar="KEY",
    envvar="WARMFLEET_LOADTEST_API_KEY",
    show_envvar=True,
    help="For every tenant without a --tenant-key.",
)
@click.option(
    "--tenant-key",
    "tenant_keys",
    multiple=True,
    type=_parse_tenant_key,
    metavar="TENANT=KEY",
    envvar="WARMFLEET_LOADTEST_TENANT_KEYS",
    show_envvar=True,
    help="One tenant's key. Repeatable.",
)
@click.option(
    "--metrics",
    "metrics_urls",
    multiple=True,
    type=parse_url,
    metavar="URL",
    help="An engine, or warmfleet's admin port, to scrape for per-replica counters. Repeatable.",
)
@click.option(
    "--prices",
    nargs=3,
    type=FiniteFloatRange(min=0),
    metavar="INPUT CACHED OUTPUT",
    help="Prices per million tokens, to report spend.",
)
@click.option(
    "--timeout", default=600.0, type=POSITIVE, help="Timeout of each request, in seconds."
)
@click.option("--min-cached", type=_FRACTION, help="Exit 1 if the prefix cache hit rate is lower.")
@click.option("--max-ttft-p99", type=POSITIVE, help="Exit 1 if p99 TTFT, in seconds, is higher.")
@click.option("--max-failed", type=click.IntRange(min=0), help="Exit 1 if more requests fail.")
@click.option("--label", help="This run's name in reports.  [default: the URL's host]")
@click.option(
    "--out",
    default=lambda: time.strftime("loadtest-%Y%m%d-%H%M%S"),
    show_default="loadtest-DATE-TIME",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="The directory for report.html, results.json and requests.csv.",
)
def loadtest(
    *,
    url: str,
    workload: Workload,
    slo: Slo,
    sweep: Sweep | None,
    model: str | None,
    api_key: str | None,
    tenant_keys: tuple[tuple[str, str], ...],
    metrics_urls: tuple[str, ...],
    prices: tuple[float, float, float] | None,
    timeout: float,
    min_slo: float | None,
    min_cached: float | None,
    max_ttft_p99: float | None,
    max_failed: int | None,
    label: str | None,
    out: Path,
) -> None:
    """Run a trace or a scenario against any OpenAI-compatible URL, and report on it.

    Exits 0 if every gate passed, 1 if one failed, 2 if the test could not run, 130 on Ctrl-C.
    """
    from warmfleet_loadtest.client.process import run_and_report
    from warmfleet_loadtest.client.target import Target
    from warmfleet_loadtest.report.findings import Gates

    token_prices = Prices(*prices) if prices else None
    target = Target(url, model, api_key, dict(tenant_keys), metrics_urls, timeout, token_prices)
    tenants, keyed_tenants = workload.tenants, target.tenant_keys.keys()
    # An unused key is an error only if a tenant has no key, which suggests a misspelled name.
    unknown_tenants = keyed_tenants - {*tenants, *TENANTS}
    if unknown_tenants and (not tenants or tenants - keyed_tenants):
        raise click.UsageError(
            f"Keys are given for {len(unknown_tenants)} tenant(s) that this workload lacks. "
            f"It has: {', '.join(tenants[:20]) or 'none'}."
        )
    compares_tenants = workload.name == "isolation" or workload.sessions[0].turns[0].question
    if compares_tenants and len(set(map(target.get_api_key, tenants))) < len(tenants):
        raise click.UsageError(f"Give each of {', '.join(tenants)} a --tenant-key of its own.")
    gates = Gates(min_slo, min_cached, max_ttft_p99, max_failed)
    raise SystemExit(run_and_report(workload, target, slo, sweep, gates, label, out))
