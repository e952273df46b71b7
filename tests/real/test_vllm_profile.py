"""`warmfleet profile` on real vLLM. The times depend on the machine, so none is asserted."""

import asyncio

from click.testing import CliRunner

from support.routers import wait_until
from support.vllm import API_KEY, BLOCK_SIZE, MAX_MODEL_LEN
from warmfleet.fleet.scrape import parse_metrics
from warmfleet_loadtest.engine.presets import load_profile
from warmfleet_loadtest.profiler.command import profile
from warmfleet_loadtest.profiler.fit import DecodeSample, PrefillSample, predict_seconds


async def test_profile_has_the_engines_capacity_and_a_fit_error(vllm_replicas, tmp_path):
    server, path = vllm_replicas[0], tmp_path / "profile.yaml"
    options = f"--url {server.url} --api-key {API_KEY} --batch-seconds 0.1 --out"

    def read_metrics():
        return parse_metrics(server.get("/metrics")).ranks[0]

    # An earlier test may have left a request running.
    await wait_until(lambda: not ((load := read_metrics().load).running or load.waiting), 200)
    result = await asyncio.to_thread(CliRunner().invoke, profile, [*options.split(), str(path)])

    assert result.exit_code == 0, (result.stderr, result.exception)
    assert "# Fit error: mean " in path.read_text()
    actual = load_profile(str(path))
    capacity_tokens = read_metrics().capacity_tokens
    assert (actual.capacity_tokens, actual.block_size) == (capacity_tokens, BLOCK_SIZE)
    assert actual.max_model_len == MAX_MODEL_LEN
    for sample in (PrefillSample(1000, 0), DecodeSample(1, 1000, 0)):
        assert predict_seconds(actual, sample) > 0
