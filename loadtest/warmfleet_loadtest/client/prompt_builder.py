"""Builds chat messages with the token lengths and shared prefixes that a workload specifies.

Within a run, a block's text and whether a message begins at it depend on its id alone. So prompts
that share ids share that prefix under any chat template, whichever sessions they belong to. No
other text repeats, within a run or between runs: a router would count it as `prefix_changed`.
"""

import hashlib
import secrets
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from warmfleet.api.load_tests import LOAD_TEST_SALT_PREFIX
from warmfleet_loadtest.workloads.words import WORDS
from warmfleet_loadtest.workloads.workload import Session, SessionTurn, Workload

type Message = dict[str, str]

# Some templates trim a message, which would change the tokens of a first word with a space.
_FIRST_WORD = "So"
_NONCE_WORDS = 4
_WORD_TABLE = np.resize(np.array([f" {w}" for w in WORDS if len(w) < 8], "S8"), 1 << 16).view("u8")
"""A word for each 16-bit value, padded with NUL to 8 bytes: faster to gather than strings."""


class TemplateOverhead(Struct, frozen=True):
    """The prompt tokens of empty chats: the chat template's, and the nonce."""

    opening: int
    """A system message and a user message."""
    exchange: int
    """Each further assistant message and user message."""


def generate_nonce() -> str:
    """The prefix of every prompt of a run, so that each run starts with a cold prefix cache."""
    return "".join(f" {secrets.choice(WORDS)}" for _ in range(_NONCE_WORDS))


def build_chat(system: str, user_texts: list[str]) -> list[Message]:
    messages = [{"role": "system", "content": _FIRST_WORD + system}]
    for text in user_texts:
        messages.append({"role": "user", "content": _FIRST_WORD + text})
        messages.append({"role": "assistant", "content": _FIRST_WORD})
    return messages[:-1]


def build_chat_body(messages: list[Message], max_tokens: int) -> dict[str, object]:
    return {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}


class PromptBuilder:
    def __init__(self, workload: Workload, overhead: TemplateOverhead) -> None:
        self._block_tokens = workload.block_tokens
        self._overhead = overhead
        self._nonce = generate_nonce()
        self._message_starts = {
            id_ for each in workload.sessions for id_ in _iter_message_starts(each)
        }

    def build_body(self, turn: SessionTurn) -> dict[str, object]:
        """Real text stays unchanged, so a `cache_salt` gives it a cold start."""
        if turn.request is None:
            return build_chat_body(self.build_messages(turn), turn.output_length)
        salt = hashlib.sha256(ascii((self._nonce, turn.request.salt)).encode()).hexdigest()
        return {**turn.request.fields, "cache_salt": LOAD_TEST_SALT_PREFIX + salt}

    def build_messages(self, turn: SessionTurn) -> list[Message]:
        # The template's tokens replace words, so that blocks keep their positions.
        message_tokens = self._overhead.exchange // 2
        position = self._overhead.opening - 2 * message_tokens
        texts: list[list[str]] = [[self._nonce]]
        for index, block_id in enumerate(turn.hash_ids):
            has_user_message = len(texts) > 1
            header = self._overhead.exchange if has_user_message else message_tokens
            limit = turn.input_length - message_tokens
            if block_id in self._message_starts and position + header <= limit:
                texts.append([])
                position += header
            elif not has_user_message:
                limit -= message_tokens  # A chat must end with a user message, even an empty one.
            num_words = min((index + 1) * self._block_tokens, limit) - position
            if num_words > 0:
                texts[-1].append(self._build_block_text(block_id, num_words))
                position += num_words
        system, *user_texts = map("".join, texts)
        messages = build_chat(system, user_texts or [""])
        if turn.question:
            messages[-1]["content"] = turn.question.text
        return messages

    def _build_block_text(self, block_id: int, num_words: int) -> str:
        """SHAKE's output is extendable, so a partial block is a prefix of the whole block."""
        digest = hashlib.shake_128(f"{self._nonce} {block_id}".encode()).digest(2 * num_words)
        padded_words = _WORD_TABLE.take(np.frombuffer(digest, np.uint16))
        return padded_words.tobytes().translate(None, b"\0").decode()


def _iter_message_starts(session: Session) -> Iterator[int]:
    """The first user message is one whole block, so that later turns repeat it. Each adds one."""
    indexes = {session.system_blocks, session.system_blocks + 1}
    for turn in session.turns:
        yield from (turn.hash_ids[index] for index in indexes if index < len(turn.hash_ids))
        indexes.add(max(len(turn.hash_ids) - 1, session.system_blocks))
