"""The CPU time that a router spends publishing a request's events, and mirroring a peer's."""

import click
import uvloop
from router_cpu import BenchmarkLoad, send_conversations
from router_processes import RouterProcess, start_replicas, start_router, start_routers

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report

REQUESTS = {
    "400 B": BenchmarkLoad(400, conversations=600, chunks=1),
    "32 kB": BenchmarkLoad(32_000, conversations=40, turns=5, chunks=1),
}


def measure_cpu_microseconds(routers: list[RouterProcess], load: BenchmarkLoad) -> list[float]:
    """Send `load` to the first router. Return each router's CPU time per request."""
    conversations = [list(load.iter_bodies()) for _ in range(load.conversations)]
    before = [router.cpu_seconds() for router in routers]
    uvloop.run(send_conversations(routers[0].url, iter(conversations)))
    return [
        (router.cpu_seconds() - seconds) / load.units * 1e6
        for router, seconds in zip(routers, before, strict=True)
    ]


@click.command()
def main() -> None:
    """Measure streamed one-token requests, with ten clients and replicas with zero step time."""
    with (
        start_replicas(4, "--time-scale=0", "--kv-events-config={}") as urls,
        start_router("warmfleet", urls) as alone,
        start_routers("warmfleet", urls, 2) as peers,
    ):
        columns = [
            measure_cpu_microseconds([alone], load) + measure_cpu_microseconds(peers, load)
            for load in REQUESTS.values()
        ]
    names = "Serving, with no peer", "Serving and publishing", "Mirroring"
    rows = [[name, *(f"{each[i]:,.0f}" for each in columns)] for i, name in enumerate(names)]
    print_report([TextTable("Router CPU per request, µs", ["", *REQUESTS], rows)], [])


if __name__ == "__main__":
    main()
