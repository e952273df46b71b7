"""The text that is sent, checked with the simulated engine's template and tokenizer."""

import itertools
import math
import operator
from functools import cache

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmfleet.prompts.body import RequestBody
from warmfleet.protocol.apis import InferenceApi
from warmfleet_loadtest.client.prompt_builder import (
    PromptBuilder,
    TemplateOverhead,
    build_chat,
    generate_nonce,
)
from warmfleet_loadtest.engine.config import MODEL_DIRECTORY
from warmfleet_loadtest.engine.text_model import load_text_model
from warmfleet_loadtest.workloads.scenarios import build_scenario
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

BLOCK_TOKENS = 32


def tokenize_chat(messages):
    body = RequestBody.parse(msgspec.json.encode({"messages": messages}))
    return load_text_model(MODEL_DIRECTORY).tokenize_prompts(InferenceApi.CHAT, body)[0]


@cache
def measure_overhead():
    one, two = (len(tokenize_chat(build_chat(generate_nonce(), [""] * count))) for count in (1, 2))
    return TemplateOverhead(opening=one, exchange=two - one)


def count_common_prefix(first, second):
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second, strict=False))))


@st.composite
def draw_turn(draw):
    """A path down a binary tree of blocks, so that prompts share prefixes of every length."""
    length = draw(st.integers(BLOCK_TOKENS, 7 * BLOCK_TOKENS))
    depth = math.ceil(length / BLOCK_TOKENS)
    forks = draw(st.lists(st.booleans(), min_size=depth, max_size=depth))
    ids = itertools.accumulate(forks, lambda parent, fork: 2 * parent + fork, initial=1)
    return SessionTurn(length, 1, list(ids)[1:])


sessions = st.builds(
    Session,
    st.just(0),
    st.lists(draw_turn(), min_size=1, max_size=3),
    system_blocks=st.integers(0, 8),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(sessions, min_size=2, max_size=4))
def test_prompts_have_the_specified_lengths_and_shared_prefixes(sessions):
    builder = PromptBuilder(Workload("test", sessions, BLOCK_TOKENS), measure_overhead())
    prompts = []
    for turn in (turn for session in sessions for turn in session.turns):
        messages = builder.build_messages(turn)
        roles = [message["role"] for message in messages]
        assert roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]
        prompts.append((turn, tokenize_chat(messages)))
        assert len(prompts[-1][1]) == turn.input_length

    for (one, one_ids), (other, other_ids) in itertools.combinations(prompts, 2):
        shorter = min(one.input_length, other.input_length)
        expected = min(count_common_prefix(one.hash_ids, other.hash_ids) * BLOCK_TOKENS, shorter)
        # Where a prompt ends, the template's closing tokens replace the last words.
        assert count_common_prefix(one_ids, other_ids) >= min(
            expected, shorter - 2 * measure_overhead().exchange
        )
        assert count_common_prefix(one_ids, other_ids) < expected + measure_overhead().opening


@pytest.mark.parametrize("name", ["chat", "agents"])
def test_a_conversation_repeats_its_first_user_message_and_grows(name):
    workload = build_scenario(name).take_first(80)
    builder = PromptBuilder(workload, measure_overhead())
    first_messages = set()
    for session in workload.sessions:
        chats = [builder.build_messages(turn) for turn in session.turns]
        assert all(each[:2] == chats[0][:2] for each in chats)
        assert len(chats) < 3 or len(chats[-1]) > len(chats[0])
        first_messages.add(chats[0][1]["content"])
    assert len(first_messages) == len(workload.sessions)


def test_single_request_first_user_message_ends_at_1024_tokens():
    turn = SessionTurn(3000, 1, range(6))
    messages = PromptBuilder(
        Workload("test", [Session(0, [turn])]), measure_overhead()
    ).build_messages(turn)
    assert len(tokenize_chat(messages[:2])) == pytest.approx(1024, abs=measure_overhead().exchange)


def test_two_runs_share_no_block():
    workload = build_scenario("rag").take_first(1)
    turn = workload.sessions[0].turns[0]
    first, second = (
        tokenize_chat(PromptBuilder(workload, measure_overhead()).build_messages(turn))
        for _ in range(2)
    )
    assert count_common_prefix(first, second) < 16
