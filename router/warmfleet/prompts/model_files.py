"""Loads a model's tokenizer and chat templates from a directory or the Hugging Face Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken, CompiledTokenizer, Tokenizer, set_max_threads

from warmfleet.prompts.chat import JsonObject
from warmfleet.prompts.template import ChatTemplate

_FILE_PATTERNS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


class ModelFilesError(Exception):
    """A tokenizer or chat template cannot be loaded."""


@dataclass(frozen=True, slots=True)
class ModelFiles:
    tokenizer: CompiledTokenizer
    templates: dict[str, ChatTemplate]
    """By name. Most models have only `default`, and a base model has none."""

    def get_template(self, *, has_tools: bool) -> ChatTemplate | None:
        return (has_tools and self.templates.get("tool_use")) or self.templates.get("default")


def load_model_files(
    source: str, revision: str | None = None, chat_template: Path | None = None
) -> ModelFiles:
    """`source` is a directory or a Hub repository. Blocking: it may download."""
    directory = resolve_model_directory(source, revision, _FILE_PATTERNS)
    try:
        config = _read_json(directory / "special_tokens_map.json")
        config |= _read_json(directory / "tokenizer_config.json")
        special_tokens = _get_special_tokens(config)
        sources = _read_templates(directory, config, chat_template)
        templates = {name: ChatTemplate(text, special_tokens) for name, text in sources.items()}
        return ModelFiles(_load_tokenizer(directory / "tokenizer.json", config), templates)
    except TemplateSyntaxError as error:
        origin = chat_template or f"The chat template of {source}"
        raise ModelFilesError(f"{origin}, line {error.lineno}: {error.message}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelFilesError(f"Cannot load the tokenizer of {source}: {error}") from error


def resolve_model_directory(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The directory `name`, or a download of that Hub repository's files matching `patterns`."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # The Hub client and its HTTP library share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise ModelFilesError(
            f"{name} is not a local directory, and the Hugging Face Hub download failed: {reason}"
        ) from error


def _load_tokenizer(path: Path, config: JsonObject) -> CompiledTokenizer:
    # Worker threads would spend more CPU than they save, and take it from the event loop.
    set_max_threads(1)
    tokenizer = Tokenizer.from_str(_read_text(path))
    tokenizer.truncation = tokenizer.padding = None
    # Some models list added tokens only in the config, and Transformers honours them.
    added = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokenizer.add_tokens([AddedToken(entry.pop("content"), **entry) for _, entry in added])
    return tokenizer.compile()


def _get_special_tokens(config: JsonObject) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _read_templates(directory: Path, config: JsonObject, override: Path | None) -> dict[str, str]:
    if override:
        return {"default": _read_text(override)}
    files = {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    if (default := directory / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: _read_text(path) for name, path in files.items()}
    entries = (config | _read_json(directory / "chat_template.json")).get("chat_template") or []
    if isinstance(entries, str):
        return {"default": entries}
    return {entry["name"]: entry["template"] for entry in entries}


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(_read_text(path)) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error
