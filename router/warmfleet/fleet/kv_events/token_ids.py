"""Decodes the `token_ids` of a KV event, a msgpack array, without a Python `int` for each id.

An id below 128 is one byte. A larger one is a type byte, then 1, 2 or 4 big-endian value bytes. A
value byte can equal a type byte, so the type bytes are found by fixed-point iteration over bit
masks, in which bit i stands for byte i.
"""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmfleet.prompts.block_hashes import TokenArray

_MIN_VECTORIZED_BYTES = 4096
"""Below this size, NumPy's call overhead exceeds the time that it saves."""
_MAX_ITERATIONS = 16
"""Each one resolves another of the consecutive value bytes that equal a type byte."""
_HEADER_BYTES = {0xDC: 3, 0xDD: 5}
_UINT8, _UINT16, _UINT32 = 0xCC, 0xCD, 0xCE
_MASKS_BY_ID_BYTES = np.array([0, 0xFF, 0xFF, 0xFFFF, 0, 0xFFFFFFFF])

_decode_list = msgspec.msgpack.Decoder(list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]).decode


def decode_token_ids(raw: msgspec.Raw) -> list[int] | TokenArray:
    """`raw` is valid msgpack. Raise ValueError unless it is an array of 32-bit unsigned ints."""
    if len(raw) < _MIN_VECTORIZED_BYTES or (token_ids := _decode_array(bytes(raw))) is None:
        return _decode_list(raw)
    return token_ids


def _decode_array(data: bytes) -> TokenArray | None:
    """Return None for what only a full msgpack decoder can handle."""
    if (header_bytes := _HEADER_BYTES.get(data[0])) is None:
        return None
    body = np.frombuffer(data, np.uint8, offset=header_bytes)
    if (value_mask := _find_value_bytes(body)) is None:
        return None
    # The other bytes each start an id. So does the one past the end.
    packed = np.frombuffer(value_mask.to_bytes(len(body) // 8 + 1, "little"), np.uint8)
    starts = np.unpackbits(~packed, count=len(body) + 1, bitorder="little").view(bool).nonzero()[0]
    # Item i is the four bytes before `body[i]`.
    words = np.ndarray(len(body) + 1, ">u4", b"\0" + data, header_bytes - 3, (1,))
    token_ids: TokenArray = _MASKS_BY_ID_BYTES.take(starts[1:] - starts[:-1])
    token_ids &= words[starts[1:]]
    return token_ids


def _find_value_bytes(body: NDArray[np.uint8]) -> int | None:
    uint8, uint16, uint32 = (_pack_bits(body == each) for each in (_UINT8, _UINT16, _UINT32))
    wide = uint16 | uint32
    candidates = types = uint8 | wide
    for _ in range(_MAX_ITERATIONS):
        widest = types & uint32
        values = types << 1 | (types & wide) << 2 | widest << 3 | widest << 4
        types, previous = candidates ^ (candidates & values), types
        if types == previous:
            has_other_type = _pack_bits(body > 0x7F) & ~(values | types)
            return None if has_other_type else values
    return None


def _pack_bits(flags: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
