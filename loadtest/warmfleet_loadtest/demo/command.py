"""`warmfleet demo`."""

import click


@click.command()
@click.option("--stay", is_flag=True, help="Keep the fleet running afterwards, until Ctrl-C.")
def demo(stay: bool) -> None:
    """Compare warmfleet with round robin on simulated replicas. Needs no GPU and no download."""
    import uvloop

    from warmfleet_loadtest.demo.comparison import run_demo

    uvloop.run(run_demo(stay=stay))
