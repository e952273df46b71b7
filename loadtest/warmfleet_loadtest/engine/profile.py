"""An engine's KV capacity and step times."""

import math
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from warmfleet.kv_cache.layout import MAX_CACHE_GROUPS

type Count = Annotated[int, msgspec.Meta(gt=0)]
type Seconds = Annotated[float, msgspec.Meta(ge=0, le=60)]


class EngineProfile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults are an 8B bf16 model on one H100, by roofline arithmetic, not by measurement."""

    capacity_tokens: Count = 430_000
    block_size: Count = 64
    max_model_len: Count = 262_144
    max_step_tokens: Count = 8192
    max_running: Count = 1024
    cache_layout: Literal["dense", "sliding_window", "mamba"] = "dense"
    state_groups: Annotated[int, msgspec.Meta(ge=0, lt=MAX_CACHE_GROUPS)] = 0
    """The sliding-window or Mamba layers for each full-attention layer. Their blocks come out of
    `capacity_tokens` too."""
    sliding_window_tokens: Annotated[int, msgspec.Meta(gt=1)] | None = None

    min_step_seconds: Seconds = 6.5e-3
    """The time to read the weights once."""
    step_overhead_seconds: Seconds = 1e-3
    prefill_seconds_per_token: Seconds = 27e-6
    attention_seconds_per_token_pair: Seconds = 1.05e-9
    """For each prefilled token and each token before it."""
    decode_seconds_per_context_token: Seconds = 47e-9

    host_capacity_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    """0 is no host tier."""
    host_load_seconds_per_token: Seconds = 5.2e-6
    """From host memory to the GPU: 128 KiB a token at 25 GB/s."""
    peer_load_seconds_per_token: Seconds | None = None
    """From a peer replica's host memory to this one's. None is no pulls."""
    kv_transfer_seconds_per_token: Seconds = 5.2e-6
    """From a prefill replica's GPU to a decode replica's: 128 KiB a token at 25 GB/s."""

    def __post_init__(self) -> None:
        if self.usable_blocks < 1:
            raise ValueError(f"capacity_tokens must hold at least two blocks of {self.block_size}")
        layout = self.cache_layout
        if (layout == "dense") != (self.state_groups == 0):
            expected = "0" if layout == "dense" else "at least 1"
            raise ValueError(f"state_groups must be {expected} with cache_layout {layout}")
        if (layout == "sliding_window") != (self.sliding_window_tokens is not None):
            raise ValueError(
                "sliding_window_tokens and cache_layout sliding_window need each other"
            )
        if layout == "mamba" and self.max_step_tokens < self.block_size:
            raise ValueError(f"max_step_tokens must be at least block_size, {self.block_size}")
        if self.state_groups and self.usable_blocks <= self.state_groups:
            raise ValueError("capacity_tokens must hold a block for each of state_groups, plus two")
        if 0 < self.host_capacity_tokens < self.block_size:
            raise ValueError(f"host_capacity_tokens must be 0 or at least {self.block_size}")
        if self.host_capacity_tokens and layout != "dense":
            raise ValueError(f"host_capacity_tokens needs cache_layout dense, got {layout}")

    @classmethod
    def load(cls, path: Path) -> EngineProfile:
        """Read a YAML or JSON file. Omitted keys keep their defaults."""
        try:
            # Not strict, because YAML reads `27e-6` as a string.
            return msgspec.yaml.decode(path.read_bytes(), type=cls, strict=False)
        except msgspec.DecodeError as error:
            raise ValueError(f"{path}: {error}") from None

    @property
    def usable_blocks(self) -> int:
        """vLLM reserves one block."""
        return self.capacity_tokens // self.block_size - 1

    @property
    def host_blocks(self) -> int:
        return self.host_capacity_tokens // self.block_size

    @property
    def can_pull(self) -> bool:
        """A pull goes from one host tier to another."""
        return self.host_capacity_tokens > 0 and self.peer_load_seconds_per_token is not None

    @property
    def lookback_tokens(self) -> int:
        """The earlier tokens whose state a new token reads, in a state group."""
        return self.sliding_window_tokens - 1 if self.sliding_window_tokens else 1

    @property
    def max_state_blocks(self) -> int:
        """The most blocks that a request holds in one state group, during a prefill chunk."""
        if self.cache_layout == "mamba":
            return 2
        num_tokens = min(self.max_model_len, self.lookback_tokens + self.max_step_tokens)
        return math.ceil(num_tokens / self.block_size) + 1

    @property
    def max_request_tokens(self) -> int:
        """The limit on prompt plus output tokens."""
        num_blocks = self.usable_blocks
        if groups := self.state_groups:
            num_blocks = max(
                num_blocks - groups * self.max_state_blocks, num_blocks // (groups + 1)
            )
        return min(self.max_model_len, num_blocks * self.block_size)

    def compute_step_seconds(
        self, tokens: int, attention_pairs: float, decode_context: int
    ) -> float:
        compute = self.prefill_seconds_per_token * tokens + self.step_overhead_seconds
        return (
            max(self.min_step_seconds, compute)
            + self.attention_seconds_per_token_pair * attention_pairs
            + self.decode_seconds_per_context_token * decode_context
        )

    def scale_step_times(self, factor: float) -> EngineProfile:
        """The same engine, with steps and KV transfers that take `factor` times as long."""
        fields = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        times = {name: value * factor for name, value in fields.items() if "seconds" in name}
        return msgspec.structs.replace(self, **times)
