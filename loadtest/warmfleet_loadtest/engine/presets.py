"""Named engine profiles. Their values are from roofline arithmetic, not from measurement."""

from pathlib import Path

from warmfleet_loadtest.engine.profile import EngineProfile

PROFILE_PRESETS = {
    # 8B parameters, bf16, one H100.
    "default": EngineProfile(),
    # 8B parameters, bf16, one L40S. Its low memory bandwidth makes decode slow.
    "8b-l40s": EngineProfile(
        capacity_tokens=190_000,
        min_step_seconds=23e-3,
        step_overhead_seconds=2e-3,
        prefill_seconds_per_token=85e-6,
        attention_seconds_per_token_pair=3.3e-9,
        decode_seconds_per_context_token=180e-9,
    ),
    # 30B parameters of which each token activates 3B, FP8, one H200.
    "30b-moe-h200": EngineProfile(
        capacity_tokens=1_000_000,
        min_step_seconds=7e-3,
        step_overhead_seconds=2e-3,
        prefill_seconds_per_token=11e-6,
        attention_seconds_per_token_pair=1.5e-9,
        decode_seconds_per_context_token=24e-9,
        kv_transfer_seconds_per_token=3.9e-6,
    ),
    # 32B parameters, bf16, A100s with tensor parallel size 2.
    "32b-a100-tp2": EngineProfile(
        capacity_tokens=300_000,
        min_step_seconds=22e-3,
        step_overhead_seconds=3e-3,
        prefill_seconds_per_token=150e-6,
        attention_seconds_per_token_pair=5e-9,
        decode_seconds_per_context_token=75e-9,
        kv_transfer_seconds_per_token=10.5e-6,
    ),
    # 70B parameters, bf16, H100s with tensor parallel size 4.
    "70b-h100-tp4": EngineProfile(
        capacity_tokens=450_000,
        min_step_seconds=16e-3,
        step_overhead_seconds=3e-3,
        prefill_seconds_per_token=75e-6,
        attention_seconds_per_token_pair=1.3e-9,
        decode_seconds_per_context_token=29e-9,
        kv_transfer_seconds_per_token=13.1e-6,
    ),
    # 27B parameters, bf16, one H200, with Gemma 3's layers: six windowed groups to a full one.
    "27b-sliding-window-h200": EngineProfile(
        capacity_tokens=920_000,
        max_model_len=131_072,
        cache_layout="sliding_window",
        state_groups=6,
        sliding_window_tokens=1024,
        min_step_seconds=15e-3,
        step_overhead_seconds=2e-3,
        prefill_seconds_per_token=90e-6,
        attention_seconds_per_token_pair=0.35e-9,
        decode_seconds_per_context_token=22e-9,
        kv_transfer_seconds_per_token=3.3e-6,
    ),
    # 35B parameters of which each token activates 3B, FP8, one H100, with Qwen3.5's layers.
    "35b-mamba-h100": EngineProfile(
        capacity_tokens=1_700_000,
        block_size=1088,
        cache_layout="mamba",
        state_groups=3,
        min_step_seconds=10e-3,
        step_overhead_seconds=2e-3,
        prefill_seconds_per_token=12e-6,
        attention_seconds_per_token_pair=0.35e-9,
        decode_seconds_per_context_token=8e-9,
        kv_transfer_seconds_per_token=0.8e-6,
    ),
}


def load_profile(path_or_preset: str | None) -> EngineProfile:
    """A file takes precedence over a preset of the same name. Raises ValueError."""
    if path_or_preset is None:
        return EngineProfile()
    try:
        return EngineProfile.load(Path(path_or_preset))
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError | IsADirectoryError)
        if is_missing and path_or_preset in PROFILE_PRESETS:
            return PROFILE_PRESETS[path_or_preset]
        raise ValueError(
            f"{path_or_preset!r} is neither a readable file ({error.strerror}) nor a preset: "
            f"{', '.join(PROFILE_PRESETS)}."
        ) from None
