"""The configuration of one simulated replica."""

from dataclasses import dataclass, field
from pathlib import Path

from warmfleet_loadtest.engine.profile import EngineProfile

MODEL_DIRECTORY = Path(__file__).parent / "model"


@dataclass(frozen=True, slots=True)
class EngineConfig:
    model: str = "simulated"
    model_aliases: tuple[str, ...] = ()
    """Further served names. As in vLLM, responses and metrics always use `model`."""
    profile: EngineProfile = field(default_factory=EngineProfile)
    tokenizer: Path = MODEL_DIRECTORY
    model_root: str | None = None
    """The model's location in `/v1/models`, instead of `tokenizer`."""
    enable_scale_out: bool = True
    """If not, the `/render` routes return 403, which is vLLM's default."""
    adapters: tuple[str, ...] = ()
    enable_lora: bool = False
    allow_runtime_lora_updating: bool = False
    """Adds the routes that load and unload adapters. A load also needs `enable_lora`."""
    api_key: str | None = None
    ranks: int = 1
    kv_events: bool = True
    whole_digests: bool = False
    """KV events carry 32-byte block hashes, instead of their last 8 bytes as an integer."""
    self_describing_events: bool = False
    """The host tier's events carry tokens and a parent, as with `self_describing_kv_events`."""
    replay_batches: int = 10_000
    max_num_queued_reqs: int | None = None
    """The limit on running plus waiting sequences, over all ranks."""
    process_metrics: bool = True
    """vLLM exports `process_start_time_seconds` only when it has one API server process."""
    peer_lookup_timeout_seconds: float = 8
    """How long a frozen source delays a pull, as in vLLM 0.36."""
    kv_lease_seconds: float = 30
    """How long a remote prefill's blocks stay pinned if no decode replica pulls them."""

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.model, *self.model_aliases
