"""The result of preprocessing a request: token counts and hashes, kept until the request ends."""

from collections.abc import Sequence
from enum import Enum

import msgspec

from warmfleet.prompts.block_hashes import BlockHash

MAX_BATCH_PARTS = 4096


class TokenSource(Enum):
    """Where the token ids behind a prompt's block hashes came from."""

    LOCAL = "local"
    """The model's tokenizer in the router, or the request itself."""
    ENGINE = "engine"
    SPLICED = "spliced"
    """An earlier turn that the engine tokenized, and its ids for any new messages."""
    ESTIMATE = "estimate"
    """Past `num_exact_blocks`, they are not the engine's."""
    NONE = "none"
    """Not applicable: a malformed or too long prompt, a stored Response, a pass-through route."""


class Prompt(msgspec.Struct, frozen=True):
    num_tokens: int
    block_hashes: Sequence[BlockHash]
    """One for each full block."""
    ring_key: int
    """The consistent-hashing key, equal for every turn of a conversation."""
    num_exact_blocks: int
    """How many leading `block_hashes` are of the engine's token ids, and so match its KV events."""
    tail_token_ids: bytes = b""
    """The last token ids, as native uint32: at least those after the tokenization cache's hit."""
    part_lengths: Sequence[int] = ()
    """For a batch, the token count of each prompt (part); empty otherwise. `num_tokens` is their
    sum, and `block_hashes` covers only the first. Past MAX_BATCH_PARTS the shortest are omitted."""
    num_choices: int = 1
    """The request's `n`: how many sequences the engine generates for each part."""
    source: TokenSource = TokenSource.LOCAL

    @property
    def is_exact(self) -> bool:
        return self.source is not TokenSource.ESTIMATE and self.source is not TokenSource.NONE

    @property
    def max_part_tokens(self) -> int:
        """The length to compare with `max_model_len`, which applies to each part separately."""
        return max(self.part_lengths, default=self.num_tokens)
