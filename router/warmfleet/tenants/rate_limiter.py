"""Tenant rate limits across routers: counted in Valkey, or else locally as limit / num_routers."""

import asyncio
import itertools
import math
import secrets
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import msgspec

from warmfleet.clients.valkey import ValkeyClient, ValkeyDownError
from warmfleet.config.schema import RateLimitSettings
from warmfleet.tenants.token_bucket import LocalRateLimiter, RateLimitExceededError

_LEASE_SECONDS = 15
"""How long a crashed router's requests still count against `concurrent_requests`."""

# LocalRateLimiter's algorithm as atomic scripts. KEYS[1] maps each bucket to the time when it is
# full again. KEYS[2] holds a lease for each open request, sorted by expiry.
_PRELUDE = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function debt(bucket) return math.max(0, (redis.call('HGET', KEYS[1], bucket) or 0) - now) end
local function spend(bucket, amount, per_minute)
  if per_minute > 0 then
    local full_at = now + debt(bucket) + amount * 60 / per_minute
    redis.call('HSET', KEYS[1], bucket, string.format('%.6f', full_at))
    redis.call('EXPIRE', KEYS[1], 86400)
  end
end
"""
_ACQUIRE = f"""{_PRELUDE}
local charges = {{
  {{'requests_per_minute', 1, tonumber(ARGV[3])}},
  {{'tokens_per_minute', tonumber(ARGV[5]), tonumber(ARGV[4])}},
}}
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now)
local cap = tonumber(ARGV[2])
if cap > 0 and redis.call('ZCARD', KEYS[2]) >= cap then return {{'concurrent_requests', '1'}} end
for _, charge in ipairs(charges) do
  local name, amount, per_minute = unpack(charge)
  local wait = per_minute > 0 and debt(name) + math.min(amount / per_minute, 1) * 60 - 60 or 0
  if wait > 0 then return {{name, tostring(wait)}} end
end
for _, charge in ipairs(charges) do spend(unpack(charge)) end
if cap > 0 then
  redis.call('ZADD', KEYS[2], now + {_LEASE_SECONDS}, ARGV[1])
  redis.call('EXPIRE', KEYS[2], {_LEASE_SECONDS})
end
"""
_RELEASE = f"""{_PRELUDE}
redis.call('ZREM', KEYS[2], ARGV[1])
spend('tokens_per_minute', tonumber(ARGV[2]), tonumber(ARGV[3]))
"""
_RENEW = f"""{_PRELUDE}
for _, lease in ipairs(ARGV) do redis.call('ZADD', KEYS[2], now + {_LEASE_SECONDS}, lease) end
redis.call('EXPIRE', KEYS[2], {_LEASE_SECONDS})
"""


@dataclass(eq=False, slots=True)
class Permit:
    tenant: str
    limits: RateLimitSettings
    tokens: int
    lease: str
    is_local: bool = False
    """Whether it was counted locally, because Valkey is absent or down."""


class RateLimiter:
    def __init__(self, valkey: ValkeyClient | None) -> None:
        self.num_routers = 1
        sources = (_ACQUIRE, _RELEASE, _RENEW)
        self._scripts = valkey and {source: valkey.register_script(source) for source in sources}
        self._local = defaultdict[str, LocalRateLimiter](LocalRateLimiter)
        self._permits: set[Permit] = set()
        self._lease_ids = map(f"{secrets.token_hex(8)}:{{}}".format, itertools.count())
        self._release_tasks: set[asyncio.Task[None]] = set()

    async def acquire(self, tenant: str, limits: RateLimitSettings, tokens: int) -> Permit:
        """Raises RateLimitExceededError."""
        permit = Permit(tenant, limits, tokens, next(self._lease_ids))
        values = (limits.concurrent_requests, limits.requests_per_minute, limits.tokens_per_minute)
        arguments = (*(value or 0 for value in values), tokens)
        try:
            rejection = await self._run_script(_ACQUIRE, tenant, permit.lease, *arguments)
        except ValkeyDownError:
            shares = (
                n and math.ceil(n / self.num_routers) for n in msgspec.structs.astuple(limits)
            )
            self._local[tenant].acquire(RateLimitSettings(*shares), tokens, monotonic())
            permit.is_local = True
        except asyncio.CancelledError:
            self.release(permit, tokens)
            raise
        else:
            if isinstance(rejection, list):
                raise RateLimitExceededError(rejection[0].decode(), float(rejection[1]))
            self._local[tenant].open_requests += bool(limits.concurrent_requests)
        self._permits.add(permit)
        return permit

    def release(self, permit: Permit, used_tokens: int) -> None:
        extra = used_tokens - permit.tokens
        if permit in self._permits:
            self._permits.remove(permit)
            self._local[permit.tenant].release(permit.limits, extra if permit.is_local else 0)
        if self._scripts:
            task = asyncio.create_task(self._release_lease(permit, 0 if permit.is_local else extra))
            self._release_tasks.add(task)
            task.add_done_callback(self._release_tasks.discard)

    async def renew_leases(self) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 3)
            leases = defaultdict(list)
            for permit in self._permits:
                if permit.limits.concurrent_requests:
                    leases[permit.tenant].append(permit.lease)
            renewals = (self._run_script(_RENEW, tenant, *ids) for tenant, ids in leases.items())
            await asyncio.gather(*renewals, return_exceptions=True)  # An unrenewed lease expires.

    async def _release_lease(self, permit: Permit, extra_tokens: int) -> None:
        """Retries, so that a brief outage does not hold the lease until it expires."""
        limit = permit.limits.tokens_per_minute or 0
        for _ in range(_LEASE_SECONDS):
            with suppress(ValkeyDownError):
                await self._run_script(_RELEASE, permit.tenant, permit.lease, extra_tokens, limit)
                return
            extra_tokens = limit = 0  # The failed call may have charged them.
            await asyncio.sleep(1)

    async def _run_script(self, source: str, tenant: str, *arguments: str | int) -> object:
        if not self._scripts:
            raise ValkeyDownError
        keys = [f"warmfleet:buckets:{tenant}", f"warmfleet:leases:{tenant}"]
        return await self._scripts[source](keys, arguments)
