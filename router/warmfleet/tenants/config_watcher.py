"""Holds the active config, and replaces it atomically when its source or a key file changes."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from warmfleet.config.parser import ConfigError, parse_config
from warmfleet.config.schema import KeySource, RouterConfig
from warmfleet.tenants.registry import TenantRegistry

logger = logging.getLogger(__name__)

STALE_AFTER_SECONDS = 90.0
_POLL_SECONDS = 0.15


class ConfigWatcher:
    def __init__(
        self,
        source: str = "",
        supports_response_cache: bool = True,
        stale_after_seconds: float = STALE_AFTER_SECONDS,
    ) -> None:
        """`source` names the config in messages. Without one, API keys pass through to vLLM."""
        passthrough = TenantRegistry(RouterConfig("passthrough"), self._read_key)
        self.registry = None if source else passthrough
        self.error: str | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._source = source
        self._supports_response_cache = supports_response_cache
        self._stale_after_seconds = stale_after_seconds
        self._data: bytes | None = None
        self._key_file_contents: dict[Path, bytes | None] = {}
        self._known_key_files: set[Path] = set()
        self._read_at = monotonic()

    @property
    def is_stale(self) -> bool:
        """Whether the source has been unreadable for so long that a rule may have been missed."""
        return bool(self._source) and monotonic() - self._read_at > self._stale_after_seconds

    def load(self, data: bytes) -> None:
        """Loads the initial config. Raises ConfigError."""
        self._data = data
        self.registry = self._build_registry(data)

    async def update(self, data: bytes) -> None:
        """Call after each successful read of the source, whether or not `data` changed."""
        self._read_at = monotonic()
        await self._reload_if_changed(data)

    async def watch_file(self, path: Path) -> None:
        previous = self._data
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            data = await asyncio.to_thread(_read_file, path)
            # Require two equal reads, so that a partly written file is not loaded.
            if data == previous and data is not None:
                await self.update(data)
            elif data is None and previous is not None:
                logger.warning("Cannot read %s; keeping the last valid config", path)
            elif data is None and self._data is not None:
                await self._reload_if_changed(self._data)  # Key files may still change.
            previous = data

    async def watch_queue(self, updates: asyncio.Queue[bytes]) -> None:
        while True:
            await self.update(await updates.get())

    async def _reload_if_changed(self, data: bytes) -> None:
        if data == self._data:
            if all(_read_file(path) == old for path, old in self._key_file_contents.items()):
                return
            await asyncio.sleep(_POLL_SECONDS)  # The key file may be partly written.
        self._data, self._key_file_contents = data, {}
        try:
            self.registry = await asyncio.to_thread(self._build_registry, data)
        except ConfigError as error:
            self.error = str(error)
            if self.registry is None:
                logger.error("Invalid config; the router is not ready. %s", error)
            else:
                logger.error("Invalid config; keeping the last valid config. %s", error)
                # Rebuild it, so that a rotated or emptied key file still takes effect.
                config = self.registry.config
                self.registry = await asyncio.to_thread(TenantRegistry, config, self._read_key)
                for key_error in self.registry.errors:
                    logger.error("%s. That key is rejected until this is fixed.", key_error)
        else:
            self.error = None
            logger.info("Loaded %s", self._source)
        self.on_change()

    def _build_registry(self, data: bytes) -> TenantRegistry:
        try:
            config = parse_config(data)
            for name, tenant in config.named_tenants.items():
                if tenant.response_cache and not self._supports_response_cache:
                    raise ConfigError(
                        f"tenants.{name}.response_cache: Expected WARMFLEET_VALKEY_URL to be set. "
                        "In-memory caches of several routers or workers would miss invalidations"
                    )
            registry = TenantRegistry(config, self._read_key)
            if registry.errors:
                raise ConfigError(registry.errors[0])
        except ConfigError as error:
            raise ConfigError(f"{self._source}: {error}") from None
        return registry

    def _read_key(self, source: KeySource) -> str | None:
        if source.file is None:
            if source.env is None or source.env not in os.environ:
                raise ValueError("Expected the environment variable named by `env` to be set")
            return os.environ[source.env]
        path = Path(source.file)
        self._key_file_contents[path] = content = _read_file(path)
        if content is None and path not in self._known_key_files:
            raise ValueError("Expected the file named by `file` to exist and be readable")
        self._known_key_files.add(path)
        try:
            key = (content or b"").decode("utf-8-sig").strip()
        except UnicodeError:
            raise ValueError("Expected the file named by `file` to be UTF-8") from None
        if not key:
            logger.warning("%s is missing or empty, so its key is revoked", path)
        return key or None


def _read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
