"""Telling restarts from load balancers, and one engine's addresses from several engines'."""

from ipaddress import ip_address

import pytest

from warmfleet.fleet.discovery.dns import select_engine_addresses
from warmfleet.fleet.restarts import RestartDetector
from warmfleet.fleet.scrape import parse_metrics


def make_scrape(start_time=None, tokens=0):
    text = f'vllm:prompt_tokens_total{{engine="0"}} {tokens}\n'
    return parse_metrics(text + (f"process_start_time_seconds {start_time}" if start_time else ""))


@pytest.mark.parametrize(
    ("scrapes", "restart_indexes", "engine_count"),
    [
        ([(1, 0), (1, 9), (2, 0), (2, 5), (3, 0)], [2, 4], 1),
        ([(1, 0), (2, 0), (3, 0)] * 3, [1, 2], 3),
        ([(start_time, 0) for start_time in range(1, 12)], [1, 2, 3, 4, 5, 6, 7], 10),
        ([(None, 0), (None, 9), (None, 9), (None, 2), (None, 4)], [3], 1),
        ([(None, 9), (None, 2)] * 5, [1, 3], 2),
    ],
    ids=["restarts", "balancer", "large balancer", "counter reset", "balancer with no ids"],
)
def test_restarts_and_load_balancers_are_distinguished(scrapes, restart_indexes, engine_count):
    detector = RestartDetector()
    results = [detector.record_scrape(make_scrape(*each), now) for now, each in enumerate(scrapes)]
    assert [index for index in range(1, len(results)) if results[index]] == restart_indexes
    assert detector.engine_count == engine_count


def test_load_balancer_left_with_one_engine_becomes_an_ordinary_replica():
    detector = RestartDetector()
    for now, start_time in enumerate([1, 2, 1]):
        detector.record_scrape(make_scrape(start_time), now)
    assert not detector.record_scrape(make_scrape(1), 1000)
    assert detector.engine_count == 1


@pytest.mark.parametrize(("start_time", "is_restart"), [(1, False), (None, True)])
def test_refused_connection_is_a_restart_only_without_a_process_id(start_time, is_restart):
    detector = RestartDetector()
    detector.record_scrape(make_scrape(start_time), 0)
    detector.record_disconnect()
    assert detector.record_scrape(make_scrape(start_time), 1) == is_restart


@pytest.mark.parametrize(
    ("process_ids", "expected"),
    [
        ({"127.0.0.1": (1,), "::1": (1,)}, ["127.0.0.1"]),
        ({"127.0.0.1": (1,), "::1": (2,)}, ["127.0.0.1", "::1"]),
        ({"127.0.0.1": (), "127.0.0.2": (), "::1": ()}, ["127.0.0.1", "127.0.0.2"]),
        ({"::1": ()}, ["::1"]),
        ({}, []),
    ],
)
def test_one_address_is_selected_for_each_engine(process_ids, expected):
    addresses = list(map(ip_address, ["127.0.0.1", "127.0.0.2", "::1"]))
    by_address = {ip_address(address): value for address, value in process_ids.items()}
    assert list(map(str, select_engine_addresses(addresses, by_address))) == expected
