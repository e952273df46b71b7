"""Sampling request bodies to a file for `warmfleet doctor`."""

import asyncio
import json
import uuid
from collections import Counter

import pytest
from click.testing import CliRunner

from support.bodies import CHAT, GENERATIVE_PATHS, make_body, make_chat_body
from support.engines import generate_words, run_engines
from support.routers import start_router, wait_until
from warmfleet.cli import main
from warmfleet.config.parser import ConfigError, parse_config
from warmfleet.telemetry.sample_file import append_if_fits

TENANTS = {name: {"api_keys": [f"sk-{name}"]} for name in ("a", "b", "private")}


def make_config(path, **settings):
    return {
        "tenants": TENANTS,
        "body_sampling": {"path": str(path), "tenants": ["a", "b"]} | settings,
    }


async def read_samples(harness, path):
    """Waits for the earlier writes: they are in order, so it queues one more."""
    harness.router.pipeline.services.sample_writer.append_line(str(path), b"\n", 2**40)
    await wait_until(lambda: path.exists() and path.read_text().endswith("\n\n"))
    return list(map(json.loads, path.read_text().splitlines()[:-1]))


async def test_doctor_finds_a_prefix_break_in_the_named_tenants_samples(tmp_path):
    path = tmp_path / "samples.jsonl"
    async with run_engines(1) as (engine,), start_router([engine], make_config(path)) as harness:
        for index in range(20):
            system = f"{uuid.uuid5(uuid.NAMESPACE_OID, str(index))}\n{generate_words(500)}"
            body = json.dumps(make_chat_body(system=system), indent=2).encode()
            await harness.send_request(CHAT, body, key="sk-a")
        for api_path in GENERATIVE_PATHS:
            await harness.send_request(api_path, make_body(api_path, "Hi"), key="sk-b")
        await harness.send_request(CHAT, make_chat_body(), key="sk-private")
        await harness.send_request(CHAT, make_chat_body(messages=1), key="sk-a")
        await harness.send_request("/tokenize", {"prompt": "Hi"}, key="sk-a")
        samples = await read_samples(harness, path)

    assert Counter(sample["tenant"] for sample in samples) == {"a": 20, "b": 4}
    assert path.stat().st_mode & 0o777 == 0o600
    labels = {sample["body"]["cache_salt"] for sample in samples}
    assert len(labels - {request.json["cache_salt"] for request in engine.prompts}) == 2
    result = await asyncio.to_thread(CliRunner().invoke, main, ["doctor", str(path)])
    assert result.exit_code == 0 and "before shared text" in result.output, result.output


async def test_fraction_takes_whole_conversations(tmp_path):
    path = tmp_path / "samples.jsonl"
    config = make_config(path, fraction=0.5)
    async with run_engines(1) as engines, start_router(engines, config) as harness:
        for index in range(20):
            for turns in ([str(index)], [str(index), "Yes.", "Why?"]):
                await harness.send_request(CHAT, make_chat_body(*turns), key="sk-a")
        samples = await read_samples(harness, path)
    turn_counts = Counter(sample["body"]["messages"][0]["content"] for sample in samples)
    assert 4 < len(turn_counts) < 16 and set(turn_counts.values()) == {2}


async def test_unwritable_file_fails_no_request(tmp_path):
    config = make_config(tmp_path / "missing/samples.jsonl")
    async with run_engines(1) as engines, start_router(engines, config) as harness:
        assert (await harness.send_request(CHAT, make_chat_body(), key="sk-a")).status == 200
        await wait_until(lambda: harness.router.pipeline.services.sample_writer.errors.error_count)


def test_file_is_bounded_made_private_and_never_a_symlink(tmp_path):
    path, link = tmp_path / "samples.jsonl", tmp_path / "link"
    path.write_bytes(b"old\n")
    path.chmod(0o644)
    assert [append_if_fits(str(path), b"new\n", 10) for _ in range(2)] == [True, False]
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"old\nnew\n", 0o600)
    link.symlink_to(path)
    with pytest.raises(OSError, match="symbolic link"):
        append_if_fits(str(link), b"new\n", 100)


def test_unknown_tenant_is_a_config_error():
    with pytest.raises(ConfigError, match=r"body_sampling\.tenants: Expected a tenant, got `c`"):
        parse_config(json.dumps(make_config("samples.jsonl", tenants=["c"])).encode())
