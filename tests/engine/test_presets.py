import json

import pytest
from click.testing import CliRunner

from warmfleet_loadtest.engine.command import engine
from warmfleet_loadtest.engine.presets import PROFILE_PRESETS, load_profile
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.simulator.command import simulate

SMALL = ["--scenario=code-completion", "--requests=20", "--policy=round-robin", "--json"]


def test_simulate_uses_the_preset():
    default, slow = (
        json.loads(CliRunner().invoke(simulate, [*SMALL, *arguments]).stdout)["round-robin"]
        for arguments in ([], ["--profile=32b-a100-tp2"])
    )
    assert slow["ttft_mean"] > 4 * default["ttft_mean"]


def test_file_takes_precedence_over_preset_but_directory_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "8b-l40s").write_text("max_running: 7")
    (tmp_path / "70b-h100-tp4").mkdir()
    assert load_profile("8b-l40s") == EngineProfile(max_running=7)
    assert load_profile("70b-h100-tp4") == PROFILE_PRESETS["70b-h100-tp4"]


def test_file_named_default_is_read_only_if_requested(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "default").write_text("max_running: 7")
    assert load_profile(None) == EngineProfile()
    assert load_profile("default") == EngineProfile(max_running=7)


@pytest.mark.parametrize(("command", "arguments"), [(engine, []), (simulate, SMALL)])
def test_unknown_profile_error_lists_the_presets(command, arguments):
    result = CliRunner().invoke(command, [*arguments, "--profile=70b"])
    assert result.exit_code == 2
    assert all(name in result.stderr for name in ("'70b'", *PROFILE_PRESETS))
