"""The workloads and fleets that the simulated benchmark compares policies on."""

import random
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from warmfleet.config.schema import SloSettings
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.simulator.policy import SimulationConfig
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.trace import read_trace
from warmfleet_loadtest.workloads.workload import Workload

CURVE_SPEEDS = (0.4, 0.5, 0.7, 0.8, 1.0, 1.1, 1.25, 1.5, 1.75, 2.0)


@dataclass(frozen=True)
class BenchmarkCase:
    workload: Workload
    config: SimulationConfig = field(default_factory=SimulationConfig)

    def replace_config(self, **changes: object) -> BenchmarkCase:
        return BenchmarkCase(self.workload, replace(self.config, **changes))


class BenchmarkCases:
    """From the public traces in `trace_directory`, or from the built-in scenarios if it is None."""

    def __init__(self, trace_directory: Path | None) -> None:
        if trace_directory:
            self._chat = read_trace(trace_directory / "conversation.jsonl")
            self._agents = read_trace(trace_directory / "agents.jsonl").warp(8)
        else:
            self._chat = build_scenario("rag").warp(0.5)
            self._agents = build_scenario("agents").warp(2)
        self.chat_name = self._chat.name

    def build_headline(self) -> dict[str, BenchmarkCase]:
        return {
            "bursts": self._build_burst_case(1.5),
            "agents": BenchmarkCase(self._agents),
            "steady": BenchmarkCase(self._chat.warp(1.5)),
            "unique": BenchmarkCase(build_scenario("unique")),
        }

    def build_burst_variants(self) -> dict[str, BenchmarkCase]:
        half = self._chat.num_requests // 2
        return {
            "first half": BenchmarkCase(self._chat.take_first(half).warp(1.5, burst=4)),
            "second half": BenchmarkCase(self._chat.skip(half).warp(1.5, burst=4)),
            "shifted bursts": BenchmarkCase(self._chat.skip(300).warp(1.5, burst=4)),
            "4 replicas": self._build_burst_case(0.75).replace_config(replicas=4),
            "32 replicas": self._build_burst_case(6).replace_config(replicas=32),
            **_build_common_variants(
                self._build_burst_case(1.5), at_half_load=self._build_burst_case(0.75)
            ),
        }

    def build_agent_variants(self) -> dict[str, BenchmarkCase]:
        # Sessions outlast the arrivals, so it takes more of them, not more speed, to add load.
        agents = self._agents
        half = BenchmarkCase(msgspec.structs.replace(agents, sessions=agents.sessions[::2]))
        return {
            "4 replicas": half.replace_config(replicas=4),
            "32 replicas": BenchmarkCase(_overlay_copies(agents, copies=4)).replace_config(
                replicas=32
            ),
            **_build_common_variants(
                BenchmarkCase(agents), at_half_load=BenchmarkCase(agents.warp(0.5))
            ),
            "3x think time": BenchmarkCase(agents.scale_think_time(3)),
        }

    def build_scenarios(self) -> dict[str, BenchmarkCase]:
        names = ("bursts", "chat", "shared-prompts", "rag", "agents")
        return {name: BenchmarkCase(build_scenario(name)) for name in names}

    def build_curve(self) -> dict[float, BenchmarkCase]:
        return {speed: self._build_burst_case(speed) for speed in CURVE_SPEEDS}

    def _build_burst_case(self, speed: float) -> BenchmarkCase:
        return BenchmarkCase(self._chat.warp(speed, burst=4))


def _build_common_variants(
    case: BenchmarkCase, at_half_load: BenchmarkCase
) -> dict[str, BenchmarkCase]:
    profile = EngineProfile()
    half_kv = msgspec.structs.replace(profile, capacity_tokens=profile.capacity_tokens // 2)
    return {
        "half the KV": case.replace_config(profile=half_kv),
        "engine twice as slow": at_half_load.replace_config(
            profile=profile.scale_step_times(2),
            router_slo=SloSettings(case.config.slo.ttft, case.config.slo.tpot),
        ),
        "no KV events": case.replace_config(kv_events=False),
        "unstreamed": case.replace_config(streamed=False),
        "3 routers": case.replace_config(routers=3),
        "no max_tokens": case.replace_config(max_tokens=False),
    }


def _overlay_copies(workload: Workload, copies: int) -> Workload:
    """Each copy is a separate tenant, and starts its sessions in a different random order."""
    starts = [session.start for session in workload.sessions]
    sessions = [
        msgspec.structs.replace(session, start=start, tenant=f"{session.tenant}-{copy}")
        for copy in range(copies)
        for session, start in zip(
            workload.sessions, random.Random(copy).sample(starts, len(starts)), strict=True
        )
    ]
    return msgspec.structs.replace(workload, sessions=sorted(sessions, key=lambda s: s.start))
