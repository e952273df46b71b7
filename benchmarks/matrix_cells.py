"""The matrix's cells: an engine profile, a workload, an SLO and a target SLO attainment."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from warmfleet_loadtest.engine.presets import PROFILE_PRESETS
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.results import Slo
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.trace import read_trace
from warmfleet_loadtest.workloads.workload import STEADY_SECONDS, Workload

SLOS = {
    "default": {"tight": Slo(1, 0.025), "loose": Slo(5, 0.1)},
    "8b-l40s": {"tight": Slo(3, 0.08), "loose": Slo(15, 0.25)},
    "30b-moe-h200": {"tight": Slo(1, 0.025), "loose": Slo(5, 0.1)},
    "32b-a100-tp2": {"tight": Slo(5, 0.08), "loose": Slo(20, 0.25)},
    "70b-h100-tp4": {"tight": Slo(2, 0.05), "loose": Slo(10, 0.15)},
}
TUNING_PROFILES = ("default", "8b-l40s")
REQUEST_COUNTS = {"conversation": 2000, "azure": 6000, "code-completion": 4000, "agents": 3000}
TARGET_ATTAINMENTS = (0.95, 0.75, 0.4)
BURST_FACTOR = 4

_TRACE_FILES = {
    "conversation": "conversation.jsonl",
    "azure": "azure-conversation.csv",
    "agents": "agents.jsonl",
}
_SCENARIOS = {"conversation": "rag", "code-completion": "code-completion", "agents": "agents"}
_BLOCK_SIZE = 256
"""Four times the presets' value, because simulation time grows with the block count."""


@dataclass(frozen=True)
class MatrixCell:
    profile_name: str
    workload_name: str
    slo_name: str
    target_attainment: float

    @property
    def series_name(self) -> str:
        """Shared by the cells that differ only in load."""
        return f"{self.profile_name}/{self.workload_name}/{self.slo_name}"

    @property
    def name(self) -> str:
        return f"{self.series_name}/{self.target_attainment * 100:.0f}"

    @property
    def is_held_out(self) -> bool:
        return self.profile_name not in TUNING_PROFILES

    @property
    def config(self) -> SimulationConfig:
        profile = replace(PROFILE_PRESETS[self.profile_name], block_size=_BLOCK_SIZE)
        return SimulationConfig(profile=profile, slo=SLOS[self.profile_name][self.slo_name])

    def scale_load(self, workload: Workload, speed: float) -> Workload:
        """Return `workload` at `speed`, with its first burst in the first quarter of the trace."""
        if self.workload_name == "agents":
            return workload.warp(speed)
        offset = max(0, STEADY_SECONDS * speed - workload.sessions[-1].start / 4)
        sessions = [replace(each, start=each.start + offset) for each in workload.sessions]
        return replace(workload, sessions=sessions).warp(speed, BURST_FACTOR).skip(0)


def build_cells(has_traces: bool) -> list[MatrixCell]:
    """No scenario substitutes for the Azure trace, so its cells need `has_traces`."""
    return [
        MatrixCell(profile_name, workload_name, slo_name, target)
        for profile_name, slos in SLOS.items()
        for workload_name in (REQUEST_COUNTS if has_traces else _SCENARIOS)
        for slo_name in slos
        for target in TARGET_ATTAINMENTS
    ]


def load_workload(name: str, trace_directory: Path | None) -> Workload:
    if trace_directory and name in _TRACE_FILES:
        return read_trace(trace_directory / _TRACE_FILES[name])
    return build_scenario(_SCENARIOS[name])


def compute_idle_violation_share(workload: Workload, profile: EngineProfile, slo: Slo) -> float:
    """The share of requests that violate `slo` alone on a replica, with an unbounded cache."""
    cached_blocks: dict[str | None, set[int]] = {}
    violation_count = 0
    for session in workload.sessions:
        blocks = cached_blocks.setdefault(session.tenant, set())
        for turn in session.turns:
            hit_count = len(list(itertools.takewhile(blocks.__contains__, turn.hash_ids)))
            blocks.update(turn.hash_ids)
            cached_tokens = min(hit_count * workload.block_tokens, turn.input_length - 1)
            new_tokens = turn.input_length - cached_tokens
            attention_pairs = new_tokens * (cached_tokens + new_tokens / 2)
            ttft = profile.compute_step_seconds(new_tokens, attention_pairs, 0)
            tpot = profile.compute_step_seconds(1, 0, turn.input_length + turn.output_length // 2)
            violation_count += (
                ttft > slo.ttft
                or (turn.output_length > 1 and tpot > slo.tpot)
                or turn.input_length + turn.output_length > profile.max_request_tokens
            )
    return violation_count / workload.num_requests
