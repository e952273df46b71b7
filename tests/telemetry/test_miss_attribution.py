import random

import msgspec
import pytest

from support.records import (
    make_fleet_status,
    make_prompt,
    make_record,
    make_replica_status,
    make_token_ids,
)
from warmfleet.prompts.block_hashes import compute_block_hashes
from warmfleet.telemetry.miss_attribution import MissAttributor, MissCause

TEXT = make_token_ids(2048)


@pytest.fixture
def attributor():
    attributor = MissAttributor()
    attributor.observe_status(
        make_fleet_status(
            make_replica_status("a", engine_prompt_tokens=9), make_replica_status("b")
        )
    )
    return attributor


def get_misses(attributor, record):
    usage = record.usage
    misses = attributor.attribute_misses(record, usage.prompt_tokens, usage.cached_tokens, 1)
    return {cause: tokens for cause, tokens, _ in misses if tokens}


def test_one_prompt_can_have_several_miss_causes(attributor):
    get_misses(attributor, make_record(TEXT))
    record = make_record(TEXT + make_token_ids(100, 1), cached=160, predicted=480, best=800)

    assert get_misses(attributor, record) == {
        MissCause.PREDICTION_WRONG: 320,
        MissCause.WARM_ELSEWHERE: 320,
        MissCause.EVICTED: 1248,
        MissCause.NEW_TEXT: 100,
    }


def test_last_block_of_repeated_prompt_is_not_evicted(attributor):
    get_misses(attributor, make_record(TEXT))
    assert get_misses(attributor, make_record(TEXT, cached=2032)) == {MissCause.NEW_TEXT: 16}


def test_first_sender_that_finishes_last_counts_as_new_text(attributor):
    first = make_record(TEXT)
    get_misses(attributor, make_record(TEXT, cached=2032))
    assert get_misses(attributor, first) == {MissCause.NEW_TEXT: 2048}


@pytest.mark.parametrize(
    "later_statuses",
    [
        [],
        [make_replica_status("a", state="down")],
        [make_replica_status("a", uid="replaced")],
        [make_replica_status("a", engine_prompt_tokens=0)],
    ],
    ids=["removed", "down", "replaced", "restarted"],
)
def test_text_on_lost_replica_counts_as_replica_gone(attributor, later_statuses):
    get_misses(attributor, make_record(TEXT))
    attributor.observe_status(make_fleet_status(make_replica_status("b"), *later_statuses))
    assert get_misses(attributor, make_record(TEXT, replica="b"))[MissCause.REPLICA_GONE] == 2032


def test_temporary_outage_does_not_count_as_replica_gone(attributor):
    get_misses(attributor, make_record(TEXT))
    for state in "down", "serving":
        attributor.observe_status(
            make_fleet_status(make_replica_status("a", state=state, engine_prompt_tokens=9))
        )
    assert get_misses(attributor, make_record(TEXT))[MissCause.EVICTED] == 2032


@pytest.mark.parametrize("vocabulary", [50_000, 50])
@pytest.mark.parametrize("shift", [1, 6, 16, 333])
def test_moved_text_is_detected_at_any_offset(attributor, shift, vocabulary):
    text = [token % vocabulary for token in TEXT]
    get_misses(attributor, make_record(text))
    misses = get_misses(
        attributor, make_record(make_token_ids(shift, 1) + text + make_token_ids(500, 2))
    )
    assert 0.9 * len(text) <= misses[MissCause.PREFIX_CHANGED] <= len(text)


def test_text_sent_only_by_another_tenant_is_new(attributor):
    get_misses(attributor, make_record(TEXT))
    assert get_misses(attributor, make_record([1, *TEXT], tenant="globex")) == {
        MissCause.NEW_TEXT: 2049
    }


def make_salted_record(ids, salt, **changes):
    root_hash = random.Random(salt).getrandbits(64)
    hashes = compute_block_hashes(root_hash, ids, 16)
    prompt = msgspec.structs.replace(make_prompt(ids), block_hashes=hashes)
    return make_record(prompt, root_hash=root_hash, **changes)


@pytest.mark.parametrize("cached", [0, 16, 480])
def test_prefix_sent_under_another_salt_counts_as_other_scope(attributor, cached):
    get_misses(attributor, make_salted_record(TEXT, "a"))
    record = make_salted_record(TEXT[:1024] + make_token_ids(500, 1), "b", cached=cached)
    assert get_misses(attributor, record) == {
        MissCause.OTHER_SCOPE: 1024 - cached,
        MissCause.NEW_TEXT: 500,
    }


@pytest.mark.parametrize(
    ("ids", "changes"),
    [([1, *TEXT[1:]], {}), (TEXT, {"model": "adapter"}), (TEXT, {"load_test_id": 7})],
    ids=["first token differs", "other adapter", "other load test"],
)
def test_text_that_a_shared_salt_would_not_hit_is_new(attributor, ids, changes):
    get_misses(attributor, make_salted_record(TEXT, "a"))
    record = make_salted_record(ids, "b", **changes)
    assert get_misses(attributor, record) == {MissCause.NEW_TEXT: len(TEXT)}


@pytest.mark.parametrize("seed", range(5))
def test_every_uncached_token_has_exactly_one_cause(attributor, seed):
    rng = random.Random(seed)
    chunks = [make_token_ids(rng.choice([0, 1, 15, 200, 700]), n) for n in range(8)] + [[7] * 300]
    for _ in range(200):
        prompt = make_prompt([token for chunk in rng.choices(chunks, k=3) for token in chunk])
        prompt = msgspec.structs.replace(
            prompt, tail_token_ids=prompt.tail_token_ids[4 * rng.randrange(400) :]
        )
        engine_tokens = round(prompt.num_tokens * rng.choice([1, 1, 0.4, 2.5]))
        cached, predicted, best = (
            rng.randint(0, engine_tokens) * rng.randint(0, 1) for _ in range(3)
        )

        misses = attributor.attribute_misses(
            make_record(prompt, predicted=predicted, best=best), engine_tokens, cached, 99
        )

        assert sum(miss.tokens for miss in misses) == engine_tokens - cached
        assert min(miss.tokens for miss in misses) >= 0
