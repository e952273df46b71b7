import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from warmfleet_loadtest.simulator.command import simulate

SMALL = ["--scenario", "chat", "--requests", "40"]
SUMMARY_KEYS = {"requests", "failed", "cached_fraction", "slo_attainment"} | {
    f"ttft_{name}" for name in ("mean", "p50", "p90", "p99")
}


def run_command(*args):
    return CliRunner().invoke(simulate, [str(arg) for arg in args], catch_exceptions=False)


def run_json(*args):
    return json.loads(run_command(*args, "--json").stdout)


def test_json_has_every_policy_and_is_the_same_in_every_process():
    code = "from warmfleet_loadtest.simulator.command import simulate; simulate()"
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code, *SMALL, "--json"], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    )

    assert first == second
    policies = json.loads(first)
    assert " ".join(policies) == (
        "warmfleet round-robin bounded-hash cache-aware llm-d-scores llm-d-guide dynamo lmetric "
        "dynamo-queue dualmap"
    )
    assert all(each.keys() >= SUMMARY_KEYS | {"session_seconds_mean"} for each in policies.values())
    assert {(each["requests"], each["failed"]) for each in policies.values()} == {(40, 0)}


def test_killed_simulation_leaves_no_worker(tmp_path):
    script = tmp_path / "endless.py"
    script.write_text(
        "import time\n"
        "from warmfleet_loadtest.simulator.process_pool import run_tasks\n"
        "def work():\n"
        "    print('working', flush=True)\n"
        "    time.sleep(90)\n"
        "if __name__ == '__main__':\n"
        "    run_tasks([work], None)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"working\n"
        parent.kill()
        assert parent.communicate(timeout=30)[0] == b""  # A worker would hold the pipe open.


def test_trace_without_sessions_omits_session_seconds(tmp_path):
    trace = tmp_path / "[red]trace.jsonl"
    line = {"timestamp": 0, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]}
    trace.write_text(json.dumps(line))

    assert "session_seconds_mean" not in run_json("--trace", trace)["warmfleet"]
    assert "Simulated: [red]trace.jsonl, 8 replicas" in run_command("--trace", trace).stdout


@pytest.mark.parametrize("args", [["dynamo", "lmetric"], ["dynamo", "--policy", "lmetric"]])
def test_policies_can_be_listed_or_repeated(args):
    assert list(run_json(*SMALL, "--policy", *args)) == ["dynamo", "lmetric"]


def test_profile_the_slo_and_think_time_each_take_effect(tmp_path):
    def run_warmfleet(*args):
        return run_json(*SMALL, "--policy", "warmfleet", *args)["warmfleet"]

    profile = tmp_path / "slow.yaml"
    profile.write_text("prefill_seconds_per_token: 270e-6\n")
    default = run_warmfleet()

    assert run_warmfleet("--profile", profile)["ttft_mean"] > 5 * default["ttft_mean"]
    assert run_warmfleet("--slo-ttft", 0.01)["slo_attainment"] < default["slo_attainment"]
    assert (
        run_warmfleet("--think-time", 3)["session_seconds_mean"]
        > 2 * default["session_seconds_mean"]
    )


def test_slo_flags_configure_warmfleet_only_when_given(tmp_path):
    profile = tmp_path / "slow.yaml"
    profile.write_text("min_step_seconds: 0.035\nprefill_seconds_per_token: 110e-6\n")
    load = ["--scenario", "unique", "--requests", 80, "--speed", 0.2, "--replicas", 4]
    load += ["--profile", profile, "--policy", "warmfleet", "lmetric"]

    unconfigured = run_json(*load)
    configured = run_json(*load, "--slo-ttft", 2, "--slo-tpot", 0.05)

    assert configured["lmetric"] == unconfigured["lmetric"]
    assert configured["warmfleet"]["ttft_mean"] != unconfigured["warmfleet"]["ttft_mean"]


@pytest.mark.parametrize("initial_replicas", [1, 16])
def test_sizing_finds_smallest_sufficient_fleet(initial_replicas):
    load = ["--scenario", "unique", "--requests", 100, "--policy", "lmetric"]

    sized = run_json(*load, "--replicas", initial_replicas, "--size-for", 0.9)["lmetric"]

    assert sized["slo_attainment"] >= 0.9
    assert run_json(*load, "--replicas", sized["replicas"] - 1)["lmetric"]["slo_attainment"] < 0.9


def test_sizing_returns_null_for_unreachable_target():
    sized = run_json(*SMALL, "--policy", "lmetric", "--slo-ttft", 0.001, "--size-for", 0.9)

    assert sized["lmetric"]["replicas"] is None


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--policy", "fastest"], "'fastest' is not one of warmfleet, round-robin"),
        (["--replicas", "0"], "--replicas"),
        (["--size-for", "90"], "--size-for"),
        (["--think-time", "nan"], "--think-time"),
    ],
)
def test_bad_option_is_named(args, message):
    result = run_command(*SMALL, *args)

    assert result.exit_code == 2
    assert message in result.stderr


def test_bad_profile_names_the_file_and_the_key(tmp_path):
    profile = tmp_path / "engine.yaml"
    profile.write_text("capacity_tokens: lots\n")

    result = run_command(*SMALL, "--profile", profile)

    assert result.exit_code == 2
    assert "engine.yaml" in result.stderr
    assert "capacity_tokens" in result.stderr


def test_profile_with_host_tier_reports_hits_by_source(tmp_path):
    profile = tmp_path / "tier.yaml"
    profile.write_text(
        "{capacity_tokens: 40000, host_capacity_tokens: 400000, peer_load_seconds_per_token: 1e-5}"
    )
    arguments = ["--scenario=agents", "--requests=120", "--replicas=3", "--policy=lmetric"]

    summary = run_json(*arguments, "--profile", profile)["lmetric"]

    by_source = summary["cached_fraction_by_source"]
    assert all(by_source[source] > 0 for source in ("gpu", "host", "peer"))
    assert sum(by_source.values()) == pytest.approx(summary["cached_fraction"])
    assert f"{by_source['peer']:.1%}" in run_command(*arguments, "--profile", profile).stdout
