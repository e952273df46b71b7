"""The engine model in virtual time."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from warmfleet_loadtest.engine.layouts import create_scheduler
from warmfleet_loadtest.engine.profile import EngineProfile
from warmfleet_loadtest.engine.scheduler import EngineBlocksRemoved, EngineRequest, EngineScheduler

SMALL = EngineProfile(capacity_tokens=640, block_size=16, max_step_tokens=100)
HYBRIDS = [
    replace(SMALL, capacity_tokens=1100, state_groups=2, **settings)
    for settings in (
        {"cache_layout": "sliding_window", "sliding_window_tokens": 40},
        {"cache_layout": "mamba"},
    )
]


def make_request(name, prompt, output, prefix_id=None, block_size=64):
    """Requests with the same `prefix_id` share their prompt's blocks."""
    shared = 0 if prefix_id is None else prompt // block_size
    block_hashes = [
        hash((0, prefix_id, index) if index < shared else (1, name, index)) % 2**64
        for index in range((prompt + output) // block_size)
    ]
    return EngineRequest(name, prompt, output, block_hashes)


def run_actions(scheduler, actions):
    """Apply (time, method, request) in order, and return each step's end and result."""
    steps = []
    for now, method, request in [*actions, (float("inf"), None, None)]:
        while (due := scheduler.step_ends_at) is not None and due <= now:
            steps.append((due, scheduler.end_step()))
        if method:
            method(scheduler, request, now)
    return steps


def get_event_times(steps, field):
    return {request.owner: due for due, result in steps for request in getattr(result, field)}


def random_actions(seed):
    rng, actions = random.Random(seed), []
    for name in range(60):
        request = make_request(name, rng.randint(1, 300), rng.randint(1, 200), rng.randrange(4), 16)
        arrival = rng.uniform(0, 20)
        actions.append((arrival, EngineScheduler.add_request, request))
        if rng.random() < 0.2:
            actions.append((arrival + rng.random(), EngineScheduler.abort_request, request))
    return sorted(actions, key=lambda action: action[0])


def test_step_times_follow_the_profile():
    steps = run_actions(
        EngineScheduler(EngineProfile()),
        [(0, EngineScheduler.add_request, make_request(0, 10_000, 3))],
    )
    first_token = 27e-6 * 10_000 + 2 * 1e-3 + 1.05e-9 * 10_000 * 5_000
    assert get_event_times(steps, "first_tokens")[0] == pytest.approx(first_token)
    assert get_event_times(steps, "finished")[0] == pytest.approx(
        first_token + 2 * 6.5e-3 + 47e-9 * 20_003
    )


def test_request_that_does_not_fit_blocks_later_requests():
    requests = [make_request(0, 400, 50), make_request(1, 400, 1), make_request(2, 10, 1)]
    steps = run_actions(
        EngineScheduler(SMALL), [(0, EngineScheduler.add_request, request) for request in requests]
    )
    first_tokens = get_event_times(steps, "first_tokens")
    assert get_event_times(steps, "finished")[0] < first_tokens[1] <= first_tokens[2]


def test_the_last_block_of_a_repeat_is_computed_again():
    scheduler, repeat = EngineScheduler(EngineProfile()), make_request(1, 128, 1, prefix_id=0)
    run_actions(
        scheduler,
        [
            (0, EngineScheduler.add_request, make_request(0, 128, 1, 0)),
            (1, EngineScheduler.add_request, repeat),
        ],
    )
    assert repeat.cached_tokens == 64


@pytest.mark.parametrize(("prompt", "output"), [(600, 25), (0, 1), (1, 0)])
def test_empty_or_oversized_request_is_rejected(prompt, output):
    with pytest.raises(ValueError, match="request"):
        EngineScheduler(SMALL).add_request(make_request(0, prompt, output), 0)


@pytest.mark.parametrize("seed", range(8))
def test_skipping_ahead_changes_no_time_and_no_event(seed):
    skipped = run_actions(EngineScheduler(SMALL), random_actions(seed))
    stepped = run_actions(EngineScheduler(SMALL, skip_ahead=False), random_actions(seed))
    assert len(skipped) < len(stepped) / 2
    for field in ("first_tokens", "finished"):
        assert get_event_times(skipped, field) == pytest.approx(get_event_times(stepped, field))
    fast, slow = (
        [(round(due, 6), event.block_hashes) for due, result in steps for event in result.events]
        for steps in (skipped, stepped)
    )
    assert fast == slow


@pytest.mark.parametrize("seed", range(8))
def test_under_preemption_no_block_leaks_and_events_describe_the_cache(seed):
    scheduler, actions = EngineScheduler(SMALL), random_actions(seed)
    steps, copies = run_actions(scheduler, actions), Counter()
    for event in (event for _, result in steps for event in result.events):
        (copies.subtract if isinstance(event, EngineBlocksRemoved) else copies.update)(
            event.block_hashes
        )

    assert scheduler.preemptions > 0
    assert scheduler.pool.usage == 0
    assert min(copies.values()) == 0 and copies.total() <= SMALL.usable_blocks
    aborted = {request for _, method, request in actions if method is EngineScheduler.abort_request}
    for _, _, request in actions:
        assert scheduler.pool.count_cached_blocks(request.block_hashes) == sum(
            copies[key] > 0 for key in request.block_hashes
        )
        assert request in aborted or request.generated_tokens == request.output_tokens


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("profile", HYBRIDS, ids=lambda each: each.cache_layout)
def test_hybrid_layout_skips_ahead_exactly_and_leaks_no_block(profile, seed):
    schedulers = [create_scheduler(profile, skip_ahead=each) for each in (True, False)]
    skipped, stepped = (run_actions(each, random_actions(seed)) for each in schedulers)
    assert len(skipped) < len(stepped)
    assert get_event_times(skipped, "finished") == pytest.approx(
        get_event_times(stepped, "finished")
    )
    fast, slow = (
        [(type(event), event.block_hashes) for _, result in steps for event in result.events]
        for steps in (skipped, stepped)
    )
    assert fast == slow
    assert all(each.preemptions > 0 and each.pool.usage == 0 for each in schedulers)


@pytest.mark.parametrize("profile", HYBRIDS, ids=lambda each: each.cache_layout)
def test_longest_request_of_a_hybrid_layout_finishes(profile):
    request = make_request(0, profile.max_request_tokens - 40, 40, block_size=16)
    run_actions(create_scheduler(profile), [(0, EngineScheduler.add_request, request)])
    assert request.generated_tokens == 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cache_layout: ring", "cache_layout"),
        ("cache_layout: mamba", "state_groups must be at least 1"),
        ("state_groups: 2", "state_groups must be 0"),
        ("{cache_layout: sliding_window, state_groups: 1}", "sliding_window_tokens"),
        ("{cache_layout: mamba, state_groups: 1, max_step_tokens: 8}", "max_step_tokens"),
        ("{cache_layout: mamba, state_groups: 9, capacity_tokens: 640}", "capacity_tokens"),
    ],
)
def test_invalid_layout_error_names_the_key(text, message, tmp_path):
    (path := tmp_path / "profile.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        EngineProfile.load(path)


def test_a_profile_file_may_have_a_bom_crlf_and_exponents(tmp_path):
    path = tmp_path / "profile.yaml"
    path.write_bytes(b"\xef\xbb\xbfblock_size: 16\r\n\r\nprefill_seconds_per_token: 5e-5\r\n")
    assert EngineProfile.load(path) == EngineProfile(block_size=16, prefill_seconds_per_token=5e-5)
