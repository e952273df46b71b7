import json
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from click.testing import CliRunner

from warmfleet_loadtest.engine.command import engine

WARMFLEET = Path(sys.executable).with_name("warmfleet")


def test_accepts_vllm_arguments_and_drains_streams_after_sigterm():
    arguments = "my/model --replicas 2 --port 0 --shutdown-timeout 60 --tensor-parallel-size 2"
    command = [WARMFLEET, "engine", *arguments.split(), "--enable-prompt-tokens-details"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            first, second = (process.stdout.readline().strip() for _ in range(2))
            with urlopen(f"{first}/v1/models") as models:
                assert json.load(models)["data"][0]["id"] == "my/model"
            body = json.dumps({"prompt": "Hi", "max_tokens": 50, "stream": True}).encode()
            with urlopen(f"{second}/v1/completions", body) as stream:
                stream.readline()
                process.send_signal(signal.SIGTERM)
                assert stream.read().endswith(b"data: [DONE]\n\n")
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_served_names_queue_limit_and_data_parallel_metrics_follow_vllm_flags():
    arguments = "--port 0 --served-model-name a --served-model-name b --data-parallel-size 2"
    command = [WARMFLEET, "engine", *arguments.split(), "--max-num-queued-reqs=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with urlopen(f"{url}/v1/models") as models, urlopen(f"{url}/metrics") as metrics:
                assert [card["id"] for card in json.load(models)["data"]] == ["a", "b"]
                assert b"process_start_time_seconds" not in metrics.read()
            with pytest.raises(HTTPError, match="503") as rejection:
                urlopen(f"{url}/v1/completions", b'{"prompt": "Hi"}')
            rejection.value.close()
        finally:
            process.kill()


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(engine, ["--port", port])
    assert result.exit_code == 1
    assert port in result.output and "already in use" in result.output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("block_sise: 16", "block_sise"),
        ("block_size: 0", "block_size"),
        ("capacity_tokens: 64", "two blocks"),
        ("a: [", "profile.yaml"),
    ],
)
def test_invalid_profile_error_names_the_cause(tmp_path, text, cause):
    (path := tmp_path / "profile.yaml").write_text(text)
    result = CliRunner().invoke(engine, ["--profile", str(path)])
    assert result.exit_code == 2
    assert cause in result.output


def test_invalid_kv_events_config_is_rejected():
    result = CliRunner().invoke(engine, ["--kv-events-config", '{"endpoint": "ipc://x"}'])
    assert result.exit_code == 2
    assert "--kv-events-config" in result.output
