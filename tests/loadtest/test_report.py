import csv
import random
import re
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from warmfleet.config.prices import Prices
from warmfleet_loadtest.report.command import compare
from warmfleet_loadtest.report.files import (
    build_report,
    find_mismatches,
    list_verdicts,
    read_report,
    write_folder,
)
from warmfleet_loadtest.report.findings import Gates, run_checks
from warmfleet_loadtest.report.tables import build_breakdown_tables, build_overview_table
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_loadtest.results import (
    LoadTestRun,
    ReplicaTokens,
    RequestResult,
    Slo,
    compute_percentile,
    summarize_results,
    summarize_run,
)


def make_result(arrival=0.0, ttft=0.5, tpot=0.01, **fields):
    fields = {"prompt_tokens": 100, "cached_tokens": 0, "output_tokens": 11} | fields
    return RequestResult(arrival=arrival, ttft=ttft, end=arrival + ttft + 10 * tpot, **fields)


def make_run(results, **fields):
    served = [each for each in results if not each.failure]
    defaults = {
        "label": "router",
        "model": "model",
        "workload": "test",
        "started": datetime(2026, 1, 1, tzinfo=UTC),
        "slo": Slo(),
        "bursts": [],
        "template_tokens": 20,
        "planned_requests": len(results),
        "asked_prompt_tokens": 100 * len(served),
        "asked_output_tokens": 11 * len(served),
    }
    return LoadTestRun(results=results, **defaults | fields)


def get_check_kinds(run, **gates):
    return [check.kind for check in run_checks(run, Gates(**gates)) if check.kind != "note"]


def get_table_rows(run, title):
    return next(table.rows for table in build_breakdown_tables(run) if table.title == title)


def test_the_summary_of_four_requests():
    summary = summarize_results(
        [
            make_result(ttft=1, session="a", cached_tokens=90),
            make_result(arrival=5, ttft=3, session="a"),
            make_result(ttft=2, tpot=0.06, cached_tokens=None),
            make_result(ttft=0.1, failure="broken stream", cached_tokens=100),
        ],
        Slo(),
    )
    assert (summary.requests, summary.failed, summary.slo_attainment) == (4, 1, 0.25)
    assert (summary.ttft_mean, summary.ttft_p50, summary.cached_fraction) == (2, 2, 0.3)
    assert summary.session_seconds_mean == pytest.approx(8.1)


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_percentiles_match_numpy(size):
    values = sorted(random.Random(size).sample(range(1000), size))
    for percent in (0, 50, 90, 99, 100):
        assert compute_percentile(values, percent) == pytest.approx(np.percentile(values, percent))


@pytest.mark.parametrize(
    ("gate", "passing_limit", "failing_limit"),
    [
        ("min_slo", 0.5, 0.51),
        ("min_cached", 0.4, 0.41),
        ("max_ttft_p99", 0.5, 0.4),
        ("max_failed", 1, 0),
    ],
)
def test_each_gate_passes_at_its_limit_and_fails_past_it(gate, passing_limit, failing_limit):
    run = make_run([make_result(cached_tokens=40), make_result(failure="timeout")])
    assert get_check_kinds(run, **{gate: passing_limit}) == ["pass"]
    assert get_check_kinds(run, **{gate: failing_limit}) == ["fail"]


def test_cached_tokens_are_unknown_without_usage_or_counters():
    results = [make_result(cached_tokens=None, replica="a")]
    run = make_run(results)
    assert ["Prefix cache hit rate", "unknown"] in build_overview_table([run]).rows
    assert get_table_rows(run, "Replicas") == [["a", "100", "100.0%", "unknown"]]
    assert get_check_kinds(run, min_cached=0) == ["fail"]

    scraped = {"a": ReplicaTokens(300, 100), "b": ReplicaTokens(100, 0)}
    run = make_run(results, scraped_replicas=scraped)
    assert summarize_run(run).cached_fraction == 0.25
    assert get_table_rows(run, "Replicas") == [
        ["a", "300", "75.0%", "33.3%"],
        ["b", "100", "25.0%", "0.0%"],
    ]


@pytest.mark.parametrize(("request_count", "expected"), [(4, "2 (0.50x)"), (2, "2")])
def test_totals_are_ranked_only_between_runs_of_one_size(request_count, expected):
    late = make_result(ttft=100)
    other = make_run([late, late, make_result(), make_result()][:request_count])
    table = build_overview_table([make_run([late] * 4), other])

    index = table.rows.index(["TTFT violations", "4", expected])
    assert ((index, 2) in table.best_cells) == (request_count == 4)


def test_partly_reported_cached_tokens_give_a_lower_bound_and_no_spend():
    results = [
        make_result(cached_tokens=80, replica="a"),
        make_result(cached_tokens=None, replica="b"),
    ]
    run = make_run(results, prices=Prices(1, 1, 1))
    report = build_report(run, Gates())
    assert (report.summary.cached_fraction, report.cost.spend) == (0.4, None)
    assert "lower bound" in report.findings[0].text
    assert [row[-1] for row in get_table_rows(run, "Replicas")] == ["80.0%", "unknown"]


def test_idle_replica_has_an_unknown_hit_rate():
    scraped = {"a": ReplicaTokens(100, 50), "b": ReplicaTokens(0, 0)}
    run = make_run([make_result(cached_tokens=None)], scraped_replicas=scraped)
    assert [row[-1] for row in get_table_rows(run, "Replicas")] == ["50.0%", "unknown"]
    assert summarize_run(run).cached_fraction == 0.5


@pytest.mark.parametrize(("cached_tokens", "kind"), [(0, "pass"), (None, "fail")])
def test_isolation_is_unproven_if_a_copy_has_unknown_cached_tokens(cached_tokens, kind):
    results = [make_result(session="a", cached_tokens=64), make_result(cached_tokens=cached_tokens)]
    assert get_check_kinds(make_run(results, workload="isolation"))[0] == kind


def test_output_shorter_than_requested_is_a_warning():
    assert get_check_kinds(make_run([make_result()])) == []
    assert get_check_kinds(make_run([make_result(output_tokens=5)])) == ["warning"]


@pytest.mark.parametrize(
    ("revisions", "kind"),
    [
        ({0: "old", 10: "new", 11: "old", 20: "new"}, "pass"),
        ({0: None, 10: "new"}, "pass"),
        ({0: "old", 10: "new", 12: "old"}, "fail"),
        ({0: None, 10: "new", 12: None}, "fail"),
        ({0: "old", 10: "old"}, "warning"),
    ],
)
def test_rule_change_must_apply_within_one_second(revisions, kind):
    results = [
        make_result(at, tenant="acme", revision=revision) for at, revision in revisions.items()
    ]
    results.append(make_result(30, tenant="globex", revision="old"))
    assert get_check_kinds(make_run(results, workload="rule-change")) == [kind]


def test_hit_rates_are_grouped_by_revision():
    run = make_run(
        [
            make_result(tenant="acme", revision="r2", cached_tokens=80),
            make_result(tenant="acme", revision="r1", cached_tokens=40),
            make_result(tenant="acme", revision="r1", cached_tokens=60),
        ]
    )
    cells = [(row[0], row[1], row[4]) for row in get_table_rows(run, "Instruction revisions")]
    assert cells == [("acme r2", "1", "80.0%"), ("acme r1", "2", "50.0%")]


def test_quiet_tenant_is_measured_before_and_during_the_flood():
    results = [
        make_result(0, 0.2, tenant="q"),
        make_result(5, 9, tenant="loud"),
        make_result(6, 3, tenant="q"),
    ]
    afterwards = [make_result(100 + second, 0.2, tenant="q") for second in range(20)]
    note = run_checks(make_run(results + afterwards, workload="noisy-neighbour"), Gates())[0]
    assert "q, had a p90 TTFT of 200 ms alone and 3.00 s under the flood" in note.text


def test_compare_reports_mismatched_settings():
    assert find_mismatches([make_run([make_result()]), make_run([make_result(ttft=9)])]) == []
    [check] = find_mismatches(
        [make_run([make_result()]), make_run([make_result()], slo=Slo(ttft=9))]
    )
    assert "SLOs" in check.text


def test_names_are_escaped_in_html_csv_and_terminal(tmp_path, capsys):
    name = "=1+1<script>[/red]\x1b[2J$\\x$"
    results = [
        make_result(tenant=name, replica=name, revision=name, request_id=name),
        make_result(1, failure="HTTP 500"),
    ]
    run = make_run(
        results, label=name, model=name, workload=name, failure_examples={"HTTP 500": name}
    )
    report = build_report(run, Gates())
    write_folder(report, tmp_path)
    print_report([build_overview_table([run]), *build_breakdown_tables(run)], report.findings)

    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="[^#]', page)
    with (tmp_path / "requests.csv").open(newline="") as file:
        row = next(csv.DictReader(file))
    assert row["tenant"] == row["request_id"] == f"'{name}"
    assert "<script>[/red]?[2J" in capsys.readouterr().out
    assert read_report(tmp_path) == report


def test_run_stopped_before_any_response_has_a_report(tmp_path):
    write_folder(build_report(make_run([], stopped_by="interrupted"), Gates()), tmp_path)
    assert "Stopped early (interrupted)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("hit", "kind", "stale_and_wrong"),
    [
        ({}, "pass", ["0", "0"]),
        ({"data_version": 2}, "fail", ["1", "0"]),
        ({"meaning": 2}, "fail", ["0", "1"]),
        ({"tenant": "globex"}, "fail", ["0", "1"]),
        ({"meaning": 2, "answered_by": "similar"}, "warning", ["0", "1"]),
        ({"answer_id": "unseen"}, "warning", ["0", "0"]),
    ],
)
def test_cached_response_is_graded_against_its_original_request(hit, kind, stale_and_wrong):
    original = {"tenant": "acme", "answer_id": "a", "meaning": 1, "data_version": 1}
    run = make_run(
        [make_result(**original | {"answered_by": "exact"} | hit), make_result(**original)]
    )
    assert get_check_kinds(run) == [kind]
    assert get_table_rows(run, "Response cache")[0][-2:] == stale_and_wrong


def test_throughput_goodput_and_verdict_split_the_violations():
    results = [
        make_result(),
        make_result(ttft=3, tpot=0.1),
        make_result(tpot=0.06),
        make_result(9, 1, 0, failure="HTTP 503"),
    ]
    report = build_report(make_run(results), Gates())
    summary = report.summary
    assert (summary.throughput, summary.goodput) == (0.3, 0.1)
    assert summary.output_tokens_per_second == 3.3
    [verdict] = list_verdicts(report)
    assert verdict.kind == "warning"
    assert "2 exceeded the TPOT limit, 1 exceeded the TTFT limit, 1 failed" in verdict.text
    assert list_verdicts(build_report(make_run(results), Gates(min_slo=0.25)))[0].kind == "pass"


def test_compare_names_runs_with_one_label_and_marks_the_better_values(tmp_path):
    for name, ttft, cached_tokens in [("before", 0.8, 50), ("after", 0.2, 25)]:
        result = make_result(ttft=ttft, cached_tokens=cached_tokens)
        report = build_report(make_run([result]), Gates())
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_bytes(msgspec.json.encode(report))
    page = tmp_path / "both.html"
    runs = [str(tmp_path / "before"), str(tmp_path / "after/results.json")]
    output = CliRunner().invoke(compare, [*runs, f"--out={page}"]).output

    assert "<th>router (before)</th><th>router (after)</th>" in page.read_text()
    assert '<td>800 ms</td><td class="best">200 ms (0.25x)</td>' in page.read_text()
    assert re.search(r"hit rate +\* 50.0% +25.0% \(0.50x\)", output)
    assert re.search(r"SLO attainment +100.0% +100.0% \(1.00x\)", output)
