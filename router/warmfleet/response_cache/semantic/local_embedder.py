"""A sentence embedding model, run in this process by ONNX Runtime."""

import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

from warmfleet.prompts.model_files import ModelFilesError, resolve_model_directory
from warmfleet.response_cache.semantic.index import Vector, quantize_embedding

_ONNX_FILE = "onnx/model.onnx"
_POOLING_FILE = "1_Pooling/config.json"
_MAX_TOKENS = 256


class LocalEmbedder:
    def __init__(self, source: str) -> None:
        """Blocks, and may download the model. Raises ModelFilesError."""
        directory = resolve_model_directory(
            source, None, ["tokenizer.json", _ONNX_FILE, _POOLING_FILE]
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(directory / _ONNX_FILE, options)
            tokenizer = Tokenizer.from_file(directory / "tokenizer.json")
            tokenizer.padding, tokenizer.truncation = None, Truncation(_MAX_TOKENS)
            self._tokenizer = tokenizer.compile()
            pooling = directory / _POOLING_FILE
            self._uses_cls_pooling = pooling.exists() and bool(
                json.loads(pooling.read_bytes()).get("pooling_mode_cls_token")
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise ModelFilesError(f"Cannot load the embedding model {source}: {error}") from error
        self._input_names = [node.name for node in self._session.get_inputs()]

    def embed(self, text: str) -> Vector:
        """Takes a few milliseconds, with the GIL released."""
        encoding = self._tokenizer.encode(text)
        inputs = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        feed = {name: np.array([inputs[name]], np.int64) for name in self._input_names}
        states = self._session.run(None, feed)[0][0]
        return quantize_embedding(states[0] if self._uses_cls_pooling else states.mean(axis=0))
