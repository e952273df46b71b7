"""Compares the hit rates that `warmfleet doctor` predicts with real vLLM's."""

import json
import random
import re

import pytest
from click.testing import CliRunner

from support.bodies import CHAT, make_body
from support.vllm import BLOCK_SIZE, MODEL, generate_text
from warmfleet.cli import main

SYSTEM_PROMPT = generate_text(2000, "rules")
NUM_USERS = 30


def make_request(user, *, salt_first):
    salt = f"{random.Random(user).randrange(10**6):06}"  # The model has a token for each digit.
    question = generate_text(20, ("question", user))
    if salt_first:
        return make_body(CHAT, question, system=f"{salt} {SYSTEM_PROMPT}", tokens=1, model=MODEL)
    return make_body(CHAT, f"{question} {salt}", system=SYSTEM_PROMPT, tokens=1, model=MODEL)


def measure_hit_rate(replica, requests):
    usages = [replica.post(CHAT, each)["usage"] for each in requests]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return 100 * cached / sum(usage["prompt_tokens"] for usage in usages)


def test_moving_salt_gives_predicted_hit_rate(vllm_replicas, tmp_path):
    replica = vllm_replicas[1]
    salted = [make_request(user, salt_first=True) for user in range(NUM_USERS)]
    path = tmp_path / "requests.jsonl"
    path.write_text("\n".join(map(json.dumps, salted)))
    model_directory = json.loads(replica.get("/v1/models"))["data"][0]["root"]

    measured_now = measure_hit_rate(replica, salted[:3])
    measured_after = measure_hit_rate(
        replica, [make_request(user, salt_first=False) for user in range(NUM_USERS)]
    )

    for options in ([], ["--tokenizer", model_directory, "--block-size", str(BLOCK_SIZE)]):
        report = CliRunner().invoke(main, ["doctor", str(path), *options]).stdout
        now, after = map(float, re.search(r"([\d.]+)% now, ([\d.]+)% after", report).groups())
        print(f"\n{options}: predicted {now}% then {after}%")
        print(f"vLLM: {measured_now}% then {measured_after:.1f}%")
        assert "1. A salt" in report
        assert "line 1, message 1 (system), character 1" in report
        assert now == measured_now == 0
        assert after == pytest.approx(measured_after, abs=2)
