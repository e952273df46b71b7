"""Chained block hashes: a block's hash covers its tokens and all the tokens before them.

    hash = parent_hash * MULTIPLIER + sum(token_ids[i] * weights[i])    modulo 2**64

Unlike vLLM's chain of SHA-256 digests, this recurrence has a closed form, so NumPy hashes a whole
prompt at once. The hashes are only scheduling hints: not cryptographic, and never sent to vLLM.
"""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NewType

import mmh3
import msgspec
import numpy as np
from numpy.typing import NDArray

BlockHash = NewType("BlockHash", int)
type TokenArray = NDArray[np.int64]

_MULTIPLIER = 0x9E3779B97F4A7C15
_MAX_SCALAR_BLOCKS = 32
"""Up to this many blocks, a Python loop is faster than NumPy's call overhead."""
_CHUNK_BLOCKS = 4096
_POWERS = np.full(_CHUNK_BLOCKS, _MULTIPLIER, np.uint64).cumprod()
_INVERSE_POWERS = np.full(_CHUNK_BLOCKS, pow(_MULTIPLIER, -1, 2**64), np.uint64).cumprod()


def compute_root_hash(
    model: str, revision: str, adapter: str | None, salt: str | None
) -> BlockHash:
    """The parent hash of a prompt's first block. Prompts with different roots share no block."""
    return BlockHash(hash_bytes(msgspec.msgpack.encode((model, revision, adapter, salt))))


def compute_block_hashes(
    parent: BlockHash, token_ids: Sequence[int] | TokenArray, block_size: int
) -> list[BlockHash]:
    """The hashes of the full blocks in `token_ids`, which follow the block `parent`."""
    num_blocks = len(token_ids) // block_size
    if not num_blocks:
        return []
    # `array` converts a list four times faster than NumPy does.
    is_list = isinstance(token_ids, list)
    buffer = array("Q", token_ids) if is_list else np.ascontiguousarray(token_ids, np.int64)
    sums = np.ndarray((num_blocks, block_size), np.uint64, buffer).dot(_get_weights(block_size))
    hashes: list[BlockHash] = []
    if num_blocks <= _MAX_SCALAR_BLOCKS:
        for block_sum in sums.tolist():
            hashes.append(parent := (parent * _MULTIPLIER + block_sum) % 2**64)
        return hashes
    for start in range(0, num_blocks, _CHUNK_BLOCKS):
        # hash[n] = M**n * sum(sums[i] * M**-i for i <= n), with the parent folded into sums[0].
        chunk = sums[start : start + _CHUNK_BLOCKS]
        chunk[0] = (chunk.item(0) + parent * _MULTIPLIER) % 2**64
        chunk *= _INVERSE_POWERS[: len(chunk)]
        hashes += (np.add.accumulate(chunk) * _POWERS[: len(chunk)]).tolist()
        parent = hashes[-1]
    return hashes


def mark_media(token_ids: list[int], media_ids: Mapping[int, str]) -> list[int]:
    """Puts a hash of each media item's id in place of its first placeholder token.

    `media_ids` is keyed by that token's index. Two images of one size have the same placeholders.
    """
    if not media_ids:
        return token_ids
    marked = token_ids.copy()
    for index, media_id in media_ids.items():
        if 0 <= index < len(marked):
            marked[index] = hash_bytes(media_id.encode()) % 2**32
    return marked


def compute_content_hashes(block_hashes: Sequence[BlockHash]) -> list[int]:
    """For each block after the first, a hash of its own tokens, independent of its prefix."""
    chain = np.array(block_hashes, np.uint64)
    content_hashes: list[int] = (chain[1:] - chain[:-1] * np.uint64(_MULTIPLIER)).tolist()
    return content_hashes


def shift_root_hash(
    block_hashes: Sequence[BlockHash], root_delta: int, start: int, stride: int
) -> NDArray[np.uint64]:
    """Returns `block_hashes[start::stride]` for a root hash that is `root_delta` larger."""
    hashes = np.array(block_hashes[start::stride], np.uint64)
    deltas = np.full(len(hashes), pow(_MULTIPLIER, stride, 2**64), np.uint64)
    deltas[:1] = root_delta * pow(_MULTIPLIER, start + 1, 2**64) % 2**64
    return hashes + np.multiply.accumulate(deltas)


def count_common_prefix(stored: Sequence[int], hashes: Sequence[int], start: int) -> int:
    """Compares `stored` with `hashes[start:]` by bisection: chains that differ never reconverge."""
    length = min(len(stored), len(hashes) - start)
    if stored[length - 1] == hashes[start + length - 1]:
        return length
    return bisect_left(range(length), True, key=lambda i: stored[i] != hashes[start + i])


def hash_bytes(data: bytes) -> int:
    """A 64-bit hash that, unlike `hash()`, is the same in every process."""
    return mmh3.mmh3_x64_128_utupledigest(data)[0]


@lru_cache(maxsize=16)
def _get_weights(block_size: int) -> NDArray[np.uint64]:
    return np.array([hash_bytes(index.to_bytes(4)) | 1 for index in range(block_size)], np.uint64)
