import random

import pytest

from warmfleet.fleet.scrape import MetricsParser, parse_metrics
from warmfleet.kv_cache.layout import StateGroup
from warmfleet.scheduling.types import EngineLoad, TokenCounters

METRICS = """\
vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 7.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 9.0
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="20",sliding_window="None"} 1.0
vllm:cache_config_info{block_size="16",engine="1",kv_cache_size_tokens="99",sliding_window="8"} 1.0
vllm:lora_requests_info{max_lora="2",running_lora_adapters="new,newer"} 20.0
vllm:lora_requests_info{max_lora="2",running_lora_adapters="old"} 10.0
process_start_time_seconds 1.5e+09
"""


def test_ranks_are_parsed_separately_and_absent_metrics_are_unknown():
    scrape = parse_metrics(METRICS)
    plain, windowed = scrape.ranks[0], scrape.ranks[1]
    assert (scrape.model, scrape.process_id) == ("m", (1.5e9,))
    assert plain.load == EngineLoad(3, None, None, frozenset({"new", "newer"}))
    assert (plain.capacity_tokens, plain.layout, plain.max_adapters) == (160, None, 2)
    assert (windowed.load.running, windowed.capacity_tokens) == (7, 99)
    assert windowed.layout.state_groups == (StateGroup(16, 8),)


def test_server_with_no_metrics_is_one_unknown_rank():
    (rank,) = parse_metrics("").ranks.values()
    assert (rank.load.running, rank.block_size, rank.cached_tokens) == (None, None, None)


def test_counters_without_a_rank_label_add_no_rank():
    scrape = parse_metrics(
        'vllm:num_preemptions_total{engine="3"} 1.0\n'
        'vllm:admission_rejections_total{reason="requests"} 2.0\n'
        'vllm:admission_rejections_total{reason="tokens"} 4.0\n'
    )
    assert {rank: metrics.overload_count for rank, metrics in scrape.ranks.items()} == {3: 7}


def test_first_admission_rejection_counts_as_overload():
    old, new = (parse_metrics(f"vllm:admission_rejections_total {n}").ranks[0] for n in (0, 1))
    assert new.was_overloaded_since(old)


def test_prefill_counter_excludes_cached_tokens():
    totals = {"prompt_tokens": 900, "prompt_tokens_cached": 600, "generation_tokens": 50}
    text = "".join(f'vllm:{name}_total{{engine="0"}} {value}\n' for name, value in totals.items())
    assert parse_metrics(text).ranks[0].load.counters == TokenCounters(300, 50)


def test_parser_that_remembers_series_agrees_with_a_new_one():
    rng, parser, lines = random.Random(0), MetricsParser(), METRICS.splitlines()
    extra_lines = [
        "# HELP vllm:num_requests_running vllm:num_requests_running 5",
        'vllm:request_decode_time_seconds_bucket{engine="0",le="0.3"} 1',
        'vllm:admission_rejections_total{reason="a #b"} 1',
        'vllm:num_requests_waiting{engine="0",model_name="m"} 1',
        'vllm:generation_tokens_total{engine="1",model_name="m"} 1',
    ]
    for _ in range(300):
        if rng.random() < 0.1:
            line = rng.choice(extra_lines)
            lines = [each for each in lines if each != line] if line in lines else [*lines, line]
        adapter, timestamp = rng.choice(["new", "other"]), rng.choice(["", "", "", " 1700000000"])
        page = "\n".join(
            f"{line.rpartition(' ')[0]} {rng.randrange(10 ** rng.randrange(1, 6))}{timestamp}"
            for line in lines
        ).replace("newer", adapter)
        assert parser.parse(page.encode()) == parse_metrics(page)


def test_invalid_value_of_a_remembered_series_is_an_error():
    parser = MetricsParser()
    parser.parse(METRICS.encode())
    with pytest.raises(ValueError, match="three"):
        parser.parse(METRICS.replace("3.0", "three").encode())
