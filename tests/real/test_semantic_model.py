"""The semantic cache with a real embedding model."""

import asyncio
import csv
import re

from click.testing import CliRunner

from support.bodies import CHAT, make_chat_body
from support.engines import run_engines
from support.near_matches import NEAR_MATCHES, PARAPHRASES
from support.routers import start_router, wait_until
from warmfleet.cli import main

EMBEDDER = "Xenova/all-MiniLM-L6-v2"


async def test_paraphrases_hit_and_near_matches_miss():
    cache = {"ttl_seconds": 300, "similar": {"threshold": 0.7, "eligible": "all"}}
    config = {
        "tenants": {"acme": {"api_keys": ["acme"], "response_cache": cache}},
        "embedder": {"model": EMBEDDER, "timeout_seconds": 30},
    }
    pairs = [*PARAPHRASES, *NEAR_MATCHES, *(pair[::-1] for pair in NEAR_MATCHES)]
    async with run_engines() as fleet, start_router(fleet, config) as harness:
        assert await asyncio.wrap_future(harness.router.pipeline.cache_lookup.searcher.model)
        for index, pair in enumerate(pairs):
            for query in pair:
                await harness.send_request(
                    CHAT, make_chat_body(query, system=f"Pair {index}"), key="acme"
                )
        await wait_until(lambda: len(harness.records) == 2 * len(pairs))

    hits = [pair for pair, r in zip(pairs, harness.records[1::2], strict=True) if r.answered_by]
    assert hits == PARAPHRASES
    assert not any(lookup.problem for record in harness.records for lookup in record.lookups)


def test_calibrate_gives_a_threshold_only_for_an_attainable_budget(tmp_path):
    path, plot = tmp_path / "pairs.csv", tmp_path / "plot.png"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = [(*pair, "TRUE") for pair in PARAPHRASES] + [(*p, "FALSE") for p in NEAR_MATCHES]
        csv.writer(file).writerows([("a", "b", "same"), *rows])

    loose, strict = (
        CliRunner().invoke(main, ["calibrate", str(path), "--plot", str(plot), "--budget", budget])
        for budget in ("0.26", "0.05")
    )

    assert loose.exit_code == 0
    assert re.search(r"threshold: 0\.\d+\nIt serves 10 pairs, 0 of them wrongly", loose.stdout)
    assert strict.exit_code == 1
    assert "No threshold" in strict.stdout
    assert plot.read_bytes().startswith(b"\x89PNG")
