import importlib
from pathlib import Path

import pytest
from msgspec.structs import replace

from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.results import RequestResult, Slo, summarize_results
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload


@pytest.fixture
def matrix(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("matrix")


def test_search_reaches_the_target_attainment_and_reuses_cached_runs(matrix, tmp_path, monkeypatch):
    cell = matrix.MatrixCell("default", "code-completion", "tight", 0.75)
    workload = build_scenario("code-completion").take_first(150)
    runner = matrix.MatrixRunner(tmp_path, matrix.compute_source_digest(), ["lmetric"])
    speed = runner.find_speed(cell, workload)

    monkeypatch.delattr(matrix, "measure_policy")
    assert runner.find_speed(cell, workload) == speed
    scaled = cell.scale_load(workload, speed)
    summary = runner.measure_baseline(scaled, "lmetric", cell.config)
    assert summary.slo_attainment == pytest.approx(0.75, abs=0.1)
    assert sum(session.start < scaled.bursts[0][0] for session in scaled.sessions) < 50


def test_idle_violation_share_counts_only_uncached_prefill(matrix):
    session = Session(0, [SessionTurn(51_200, 10, range(100))])
    workload = Workload("test", [session] * 4)
    assert matrix.compute_idle_violation_share(workload, EngineProfile(), Slo(1, 0.05)) == 0.25
    assert matrix.compute_idle_violation_share(workload, EngineProfile(), Slo(9, 0.005)) == 1


def test_summary_separates_held_out_cells_and_ties_a_p99_within_the_slo(matrix):
    template = summarize_results([RequestResult(arrival=0, end=1, ttft=1)] * 100, Slo())

    def build_result(is_held_out, warmfleet, *baselines):
        ours, *others = (
            replace(template, slo_attainment=attainment, ttft_p99=p99)
            for attainment, p99 in (warmfleet, *baselines)
        )
        return matrix.CellResult("cell", is_held_out, 1, Slo(), 0, ours, ours, others)

    table = matrix.build_matrix_summary_table(
        [
            build_result(False, (0.9, 1.9), (0.6, 0.5)),
            build_result(True, (0.93, 16), (0.95, 8), (0.5, 4)),
        ]
    )

    rows = {metric: values for metric, _, *values in table.rows}
    assert rows["Violation ratio in those cells, geometric mean"] == ["0.25", "n/a", "0.25"]
    assert rows["p99 TTFT ratio, geometric mean"] == ["1.00", "4.00 ✗", "2.00 ✗"]
    assert rows["Points of SLO attainment below the best baseline, worst cell"][-1] == "2.00 ✗"
