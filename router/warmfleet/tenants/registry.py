"""Maps API keys to tenants, for one version of the config."""

import hashlib
import re
from collections.abc import Callable

import msgspec

from warmfleet.config.aliases import AliasTable
from warmfleet.config.schema import KeySource, RouterConfig, TenantSettings
from warmfleet.tenants.media_urls import normalize_host_pattern

_PASSTHROUGH_SETTINGS = TenantSettings(api_keys=())
_VARIABLE_REFERENCE = re.compile(r"\$([{(].*[})]|[A-Z_][A-Z0-9_]*)")

type KeyReader = Callable[[KeySource], str | None]
"""Returns None for a revoked key. Raises ValueError."""


class TenantPolicy(msgspec.Struct, frozen=True):
    common_instructions: str
    tenant_instructions: str
    revision: str
    """A hash of both texts and of the tool rules."""


class Tenant(msgspec.Struct, frozen=True):
    name: str
    settings: TenantSettings
    policy: TenantPolicy | None = None
    passthrough_key: str | None = None
    """The caller's API key, for vLLM to check. Set only when no tenants are configured."""
    allowed_media_hosts: frozenset[str] = frozenset()

    @property
    def identity(self) -> tuple[str, str]:
        """An input of the salt. A configured tenant's identity survives key rotation."""
        if self.passthrough_key is None:
            return ("tenant", self.name)
        return ("key", self.passthrough_key)

    def can_use_model(self, model: str) -> bool:
        return self.settings.models is None or model in self.settings.models


class TenantRegistry:
    """Immutable, so a request never sees a partial config update."""

    def __init__(self, config: RouterConfig, read_key: KeyReader) -> None:
        self.config = config
        self.aliases = AliasTable(config.aliases)
        self.errors: list[str] = []
        """One for each unusable key. They are logged, so they never quote the key's source."""
        hosts = config.allowed_media_hosts
        if hosts is None:
            hosts = frozenset(() if config.named_tenants else ("*",))
        self._media_hosts = frozenset(map(normalize_host_pattern, hosts))
        tenants: dict[bytes, Tenant] = {}
        duplicates = set()
        for name, settings in config.named_tenants.items():
            policy = _build_policy(config.common_instructions, settings)
            tenant = Tenant(name, settings, policy, None, self._media_hosts)
            for index, source in enumerate(settings.api_keys):
                try:
                    digest = _load_key_digest(source, read_key)
                    if digest and (owner := tenants.setdefault(digest, tenant)) is not tenant:
                        duplicates.add(digest)
                        raise ValueError(f"tenant `{owner.name}` has the same key")
                except ValueError as error:
                    self.errors.append(f"tenants.{name}.api_keys[{index}]: {error}")
        self._by_digest = {digest: tenants[digest] for digest in tenants.keys() - duplicates}

    def authenticate(self, key: str) -> Tenant | None:
        if self.config.tenants == "passthrough":
            return Tenant("default", _PASSTHROUGH_SETTINGS, None, key, self._media_hosts)
        # The lookup is by digest, so its timing reveals nothing about a valid key.
        return self._by_digest.get(_hash_key(key)) if key else None


def _load_key_digest(source: str | KeySource, read_key: KeyReader) -> bytes | None:
    if isinstance(source, KeySource) and source.sha256:
        return bytes.fromhex(source.sha256)
    key = source if isinstance(source, str) else read_key(source)
    if key is None:
        return None
    if not (key := key.strip()):
        raise ValueError("Expected a key, but it is empty")
    if "\n" in key:
        raise ValueError("Expected one key, but it has several lines")
    if _VARIABLE_REFERENCE.fullmatch(key):
        raise ValueError("Expected a key, but variables are not expanded. Write {env: NAME}")
    return _hash_key(key)


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _build_policy(common_instructions: str, settings: TenantSettings) -> TenantPolicy | None:
    texts = (common_instructions.strip(), settings.instructions.strip())
    if not (any(texts) or settings.tools):
        return None
    content = msgspec.json.encode((*texts, settings.tools), order="deterministic")
    return TenantPolicy(*texts, hashlib.sha256(content).hexdigest()[:32])
