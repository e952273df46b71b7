"""Calibrates the semantic cache on half of PAIRS, evaluates it on the rest, and times lookups.

python benchmarks/semantic_cache.py [PAIRS]

Without PAIRS it only times lookups.
"""

import asyncio
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

from warmfleet.cli import open_input_file
from warmfleet.response_cache.semantic.calibration import (
    OperatingPoint,
    compute_curve,
    score_pairs,
    select_operating_point,
)
from warmfleet.response_cache.semantic.index import EmbeddedQuery, QueryIndex, quantize_embedding
from warmfleet.response_cache.semantic.local_embedder import LocalEmbedder
from warmfleet.response_cache.semantic.pairs import read_pairs

ENTRIES = 100_000


def evaluate_thresholds(model, pairs):
    half = len(pairs) // 2
    scores = list(score_pairs(pairs, model.embed))
    for name in ("verified", "cosine"):
        values = [getattr(score, name) for score in scores]
        points = compute_curve(values[:half], pairs[:half])
        observed = max(
            (p for p in points if p.false_hit_rate <= 0.05), key=lambda p: p.hit_count, default=None
        )
        choices = {
            f"bound within {b:.0%}": select_operating_point(points, b)
            for b in (0.05, 0.07, 0.1, 0.15)
        }
        for rule, selected in (choices | {"observed within 5%": observed}).items():
            if selected is None:
                print(f"{name}, {rule}: no threshold")
                continue
            held_out = zip(values[half:], pairs[half:], strict=True)
            hits = [pair.same for value, pair in held_out if value >= selected.threshold]
            held_out_point = OperatingPoint(selected.threshold, len(hits), hits.count(False))
            print(f"{name}, {rule}: {selected}, then {held_out_point}")


async def time_lookups(model):
    """The worst case: every entry has the query's context and template."""
    text, random = "How do I renew my passport?", np.random.default_rng(0)
    dimensions = len(model.embed(text))
    index = QueryIndex(dimensions, 2**27)
    for _ in range(ENTRIES):
        index.add(
            EmbeddedQuery(b"", text, quantize_embedding(random.normal(size=dimensions))), b"key", 1
        )

    def time_lookup():
        started_at = time.perf_counter()
        index.search(EmbeddedQuery(b"", text, model.embed(text)), 0.9, 0)
        return time.perf_counter() - started_at

    loop = asyncio.get_running_loop()
    lookups = loop.run_in_executor(None, lambda: [time_lookup() for _ in range(100)])
    stalls = []
    while not lookups.done():
        started_at = time.perf_counter()
        await asyncio.sleep(0.001)
        stalls.append(time.perf_counter() - started_at - 0.001)
    print(f"a lookup among {ENTRIES:,}: {1000 * median(await lookups):.1f} ms")
    print(f"longest event loop stall: {1000 * max(stalls):.1f} ms")


if __name__ == "__main__":
    embedder = LocalEmbedder("Xenova/all-MiniLM-L6-v2")
    for path in sys.argv[1:]:
        evaluate_thresholds(embedder, read_pairs(open_input_file(Path(path)).read().decode()))
    asyncio.run(time_lookups(embedder))
