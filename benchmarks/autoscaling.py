"""GPU-hours of warmfleet's autoscaler, a fixed fleet and an HPA, at equal SLO attainment.

All three use warmfleet's scheduler and the operator's plan, so only the replica count differs.
"""

import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
from simulated import write_tables

from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.results import summarize_results
from warmfleet_loadtest.simulator.autoscaled_fleet import (
    AutoscaledFleet,
    Autoscaler,
    SimulatedDemand,
)
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.simulator.process_pool import collect_with_progress, run_tasks
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.trace import read_trace
from warmfleet_loadtest.workloads.workload import Session, Workload
from warmfleet_operator.autoscaler import Demand, compute_desired_replicas

HOUR = 3600
MAX_REPLICAS = 24
INITIAL_REPLICAS = 4
HPA_TARGETS = (2, 1, 0.5, 0.25, 0.12, 0.06, 0.03)


class LoadPattern(NamedTuple):
    seconds: float
    speed: Callable[[float], float]
    """The arrival rate at each time, as a multiple of the source's own."""


LOADS = {
    "daily cycle": LoadPattern(
        2 * HOUR, lambda t: 1.2 - 0.9 * math.cos(2 * math.pi * t / (2 * HOUR))
    ),
    "20-minute burst": LoadPattern(1.5 * HOUR, lambda t: 2 if 2400 <= t < 3600 else 0.5),
    "30-second bursts": LoadPattern(HOUR / 2, lambda t: 2.8 if t % 120 >= 90 else 0.7),
}


class AutoscalingResult(NamedTuple):
    gpu_hours: float
    slo_attainment: float


class QueueLengthHpa:
    """Kubernetes' default HPA behavior, on the mean queue length per replica over 60 s."""

    def __init__(self, target: float) -> None:
        self._target = target
        self._next_sync_at = 0.0
        self._recommendations: deque[int] = deque([INITIAL_REPLICAS], maxlen=300 // 15)

    def __call__(self, history: Sequence[SimulatedDemand], current: int) -> int:
        now = history[-1].timestamp
        if now < self._next_sync_at:
            return current
        self._next_sync_at = now + 15
        queues = [demand.num_queued for demand in history if demand.timestamp > now - 60]
        required = sum(queues) / len(queues) / self._target
        is_within_tolerance = abs(required / current - 1) <= 0.1
        self._recommendations.append(current if is_within_tolerance else math.ceil(required))
        if self._recommendations[-1] > current:
            return min(self._recommendations[-1], max(2 * current, current + 4))
        return min(current, max(self._recommendations))


def keep_replica_count(history: Sequence[Demand], current: int) -> int:
    return current


def build_workload(source: Workload, load: LoadPattern) -> Workload:
    """Repeat the source's sessions as Poisson arrivals. Repetitions share no prefix."""

    def repeat_sessions() -> Iterator[Session]:
        for repetition in itertools.count():
            for session in source.sessions:
                yield msgspec.structs.replace(session, tenant=f"{session.tenant}-{repetition}")

    rate = len(source.sessions) / source.sessions[-1].start
    rng, now, sessions = random.Random(0), 0.0, []
    for session in repeat_sessions():
        if now > load.seconds:
            break
        sessions.append(msgspec.structs.replace(session, start=now))
        now += rng.expovariate(rate * load.speed(now))
    return Workload(source.name, sessions)


def run_fleet(
    workload: Workload, autoscaler: Autoscaler, replicas: int = INITIAL_REPLICAS
) -> AutoscalingResult:
    config = SimulationConfig(replicas)
    fleet = AutoscaledFleet(workload, config, autoscaler, MAX_REPLICAS)
    attainment = summarize_results(
        collect_with_progress(fleet.simulation.run()), config.slo
    ).slo_attainment
    return AutoscalingResult(fleet.gpu_seconds / HOUR, attainment)


def interpolate_gpu_hours(
    attainment: float, trials: Sequence[Callable[[], AutoscalingResult]], start_index: int
) -> float | None:
    """Interpolate between the two adjacent trials, in cost order, that bracket `attainment`."""
    get_result = cache(lambda index: trials[index]() if index >= 0 else AutoscalingResult(0, 0))
    index = start_index
    while get_result(index).slo_attainment < attainment:
        index += 1
        if index == len(trials):
            return None
    while get_result(index - 1).slo_attainment >= attainment:
        index -= 1
    below, above = get_result(index - 1), get_result(index)
    fraction = (attainment - below.slo_attainment) / (above.slo_attainment - below.slo_attainment)
    return min(below.gpu_hours + fraction * (above.gpu_hours - below.gpu_hours), above.gpu_hours)


def build_baseline_searches(
    workload: Workload, warmfleet_result: AutoscalingResult
) -> list[Callable[[], float | None]]:
    fixed = [
        partial(run_fleet, workload, keep_replica_count, size)
        for size in range(1, MAX_REPLICAS + 1)
    ]
    hpa = [partial(run_fleet, workload, QueueLengthHpa(target)) for target in HPA_TARGETS]
    mean_size = warmfleet_result.gpu_hours * HOUR / workload.sessions[-1].start
    return [
        partial(
            interpolate_gpu_hours,
            warmfleet_result.slo_attainment,
            fixed,
            min(math.ceil(mean_size), MAX_REPLICAS - 1),
        ),
        partial(interpolate_gpu_hours, warmfleet_result.slo_attainment, hpa, len(hpa) // 2),
    ]


@click.command(help=__doc__)
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory of conversation.jsonl. The default is the built-in chat scenario.",
)
@click.option(
    "--out",
    "output_directory",
    default="out/bench",
    type=click.Path(file_okay=False, path_type=Path),
)
def main(traces: Path | None, output_directory: Path) -> None:
    source = (
        read_trace(traces / "conversation.jsonl") if traces else build_scenario("chat").warp(0.5)
    )
    rows = []
    for name, load in LOADS.items():
        workload = build_workload(source, load)
        [warmfleet_result] = run_tasks(
            [partial(run_fleet, workload, compute_desired_replicas)], workload.num_requests
        )
        baselines = [
            f"{hours:.1f} ({warmfleet_result.gpu_hours / hours - 1:+.0%})"
            if hours
            else "not reached"
            for hours in run_tasks(build_baseline_searches(workload, warmfleet_result), None)
        ]
        rows.append(
            [
                name,
                f"{warmfleet_result.slo_attainment:.1%}",
                f"{warmfleet_result.gpu_hours:.1f}",
                *baselines,
            ]
        )
    title = "Simulated: GPU-hours at equal SLO attainment (warmfleet's difference in brackets)"
    output_directory.mkdir(parents=True, exist_ok=True)
    columns = ["LoadPattern", "In SLO", "warmfleet", "Fixed fleet", "HPA on queue"]
    write_tables([TextTable(title, columns, rows)], output_directory / "autoscaling.md")


if __name__ == "__main__":
    main()
