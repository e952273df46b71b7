"""Without tenants, vLLM checks API keys. The router asks it to, for routes on which it does not."""

import asyncio
from collections.abc import Iterable

from cachetools import TTLCache

from warmfleet.clients.control import CONTROL_ERRORS, HttpStatusError
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.protocol.errors import InvalidApiKeyError, UnavailableError

_MAX_QUERIED_REPLICAS = 3
_MAX_ACCEPTED_KEYS = 1024
_ACCEPTED_KEY_TTL_SECONDS = 10.0


async def check_passthrough_key(replicas: Iterable[UpstreamReplica], key: str) -> None:
    """Raises LocalReplyError unless one of `replicas` accepts `key`.

    It queries several concurrently, so a hung or misconfigured replica cannot set the result.
    """
    available = (replica for replica in replicas if replica.is_available)
    queried = sorted(available, key=lambda r: not r.is_healthy)[:_MAX_QUERIED_REPLICAS]
    tasks = [asyncio.create_task(_is_key_accepted(replica, key)) for replica in queried]
    try:
        async for task in asyncio.as_completed(tasks):
            if task.result():
                return
    finally:
        for task in tasks:
            task.cancel()
    if any(task.result() is False for task in tasks):
        raise InvalidApiKeyError
    raise UnavailableError("No replica is up.")


async def _is_key_accepted(replica: UpstreamReplica, key: str) -> bool | None:
    """Returns None if the replica fails for another reason than the key."""
    try:
        await replica.api.fetch("/v1/models", key=key)
    except CONTROL_ERRORS as error:
        return False if isinstance(error, HttpStatusError) and error.status == 401 else None
    return True


class AcceptedKeyCache:
    """Saves a call to the replicas for each request. Each model can have its own `--api-key`."""

    def __init__(self) -> None:
        self._entries: TTLCache[tuple[str | None, str], bool] = TTLCache(
            _MAX_ACCEPTED_KEYS, _ACCEPTED_KEY_TTL_SECONDS
        )

    async def check_key(
        self, model: str | None, replicas: Iterable[UpstreamReplica], key: str
    ) -> None:
        if (model, key) not in self._entries:
            await check_passthrough_key(replicas, key)
            self._entries[model, key] = True
