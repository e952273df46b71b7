"""Values derived from the salt secret: cache salts, media ids and stored Response ids.

The HMAC inputs are persistent: changing one invalidates every cached prefix or stored Response.
"""

import hashlib
import hmac
import json
import secrets

from warmfleet.prompts.body import RequestBody
from warmfleet.tenants.end_user import get_end_user
from warmfleet.tenants.registry import Tenant

type CacheScope = tuple[object, ...]
"""Requests share cached blocks only if their scopes are equal."""

_ID_PREFIX = "resp_"
_TAG_LENGTH = 12
_MODEL_TAG_LENGTH = 4
_MAC_LENGTH = 32


def get_cache_scope(tenant: Tenant, body: RequestBody) -> CacheScope:
    settings = tenant.settings
    if settings.sharing_group:
        return ("group", settings.sharing_group, settings.salt_version)
    if settings.cache_scope == "user":
        return (*tenant.identity, settings.salt_version, get_end_user(body))
    return (*tenant.identity, settings.salt_version)


def has_current_revision(tenant: Tenant, response_id: str) -> bool:
    return response_id.startswith(_get_revision_tag(tenant), len(_ID_PREFIX) + _TAG_LENGTH)


def is_response_of_model(response_id: str, model: str) -> bool:
    return response_id.startswith(_get_model_tag(model), len(_ID_PREFIX) + 2 * _TAG_LENGTH)


def _get_model_tag(model: str) -> str:
    return hashlib.sha256(model.encode()).hexdigest()[:_MODEL_TAG_LENGTH]


def _get_revision_tag(tenant: Tenant) -> str:
    return tenant.policy.revision[:_TAG_LENGTH] if tenant.policy else "0" * _TAG_LENGTH


class Signer:
    def __init__(self, secret: bytes) -> None:
        self._hmac = hmac.new(secret, digestmod="sha256")

    def derive_salt(self, scope: CacheScope, client_salt: str | None) -> str:
        """`client_salt` can only subdivide `scope`."""
        return self._sign("salt", scope, client_salt)

    def derive_scope_label(self, scope: CacheScope, client_salt: str | None) -> str:
        """Equal whenever the salts are, but safe to write to a file."""
        return self._sign("label", scope, client_salt)

    def derive_media_id(self, scope: CacheScope, uuid: object) -> str:
        return self._sign("media", scope, uuid)

    def derive_caller_id(self, tenant: Tenant) -> str:
        """Returns an id that is safe to log, even when the caller's identity is its API key."""
        if tenant.passthrough_key is None:
            return tenant.name
        return self._sign("caller", tenant.identity)

    def derive_fingerprint(self) -> str:
        """Lets routers compare their secrets without revealing them."""
        return self._sign("fingerprint")[:_TAG_LENGTH]

    def derive_peer_key(self) -> bytes:
        """The pre-shared key of the event streams between routers."""
        return self._sign("peer").encode()

    def derive_replica_tag(self, replica: str) -> str:
        return self._sign("replica", replica)[:_TAG_LENGTH]

    def create_response_id(self, tenant: Tenant, replica: str, model: str) -> str:
        """`resp_`, the replica, revision and model tags, a nonce and a MAC bound to the tenant."""
        tags = self.derive_replica_tag(replica) + _get_revision_tag(tenant) + _get_model_tag(model)
        payload = _ID_PREFIX + tags + secrets.token_hex(6)
        return payload + self._sign("response", tenant.identity, payload)

    def verify_response_id(self, tenant: Tenant, response_id: str) -> str | None:
        """Returns the id's replica tag, or None if the id was not issued to `tenant`."""
        payload, mac = response_id[:-_MAC_LENGTH], response_id[-_MAC_LENGTH:]
        expected = self._sign("response", tenant.identity, payload)
        if not (mac.isascii() and hmac.compare_digest(mac, expected)):
            return None
        return payload.removeprefix(_ID_PREFIX)[:_TAG_LENGTH]

    def _sign(self, *parts: object) -> str:
        mac = self._hmac.copy()
        mac.update(json.dumps(parts).encode())  # JSON delimits the parts unambiguously.
        return mac.hexdigest()[:_MAC_LENGTH]
