"""Write the simulated engine's tokenizer. Run it again when the load tester's words change."""

import json
from itertools import product
from string import ascii_lowercase

from warmfleet_loadtest.engine.config import MODEL_DIRECTORY
from warmfleet_loadtest.workloads.words import WORDS

# Byte-level tokenizers spell each unprintable byte as a character from U+0100 on.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTES = [*map(chr, PRINTABLE), *map(chr, range(0x100, 0x200 - len(PRINTABLE)))]
SPACE = "\u0120"

special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
pairs = list(product(SPACE + ascii_lowercase, ascii_lowercase))
tokens = dict.fromkeys([*special, *BYTES, *map("".join, pairs), *(SPACE + word for word in WORDS)])
byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)

tokenizer = {
    "version": "1.0",
    "added_tokens": [
        {"id": index, "content": token, "special": True, **unset}
        for index, token in enumerate(special)
    ],
    "pre_tokenizer": byte_level,
    "decoder": byte_level,
    "model": {
        "type": "BPE",
        "ignore_merges": True,
        "vocab": {token: index for index, token in enumerate(tokens)},
        "merges": [" ".join(pair) for pair in pairs],
    },
}
(MODEL_DIRECTORY / "tokenizer.json").write_bytes(json.dumps(tokenizer, ensure_ascii=False).encode())
