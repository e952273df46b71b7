"""The response cache's store in Valkey. Each operation is one Lua script, so it is atomic."""

from typing import Any

from warmfleet.clients.valkey import LuaArguments, ValkeyClient, ValkeyDownError
from warmfleet.response_cache.store import CacheKey, CacheStoreError, create_epoch, get_tag_slots

_EPOCH_GRACE_MILLISECONDS = 3_600_000
"""Epochs outlive the entries' TTL by this much, so that a slow generation can still be stored."""

# KEYS: epochs (hash), entries (hash), expiry times (sorted set). Tag slots are ARGV[6] onwards.
# The token includes the server's run_id: a restored or promoted server may lack invalidations.
_PRELUDE = """
local key, ttl = ARGV[1], tonumber(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function epoch_token()
  local parts = {string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')}
  for _, epoch in ipairs(redis.call('HMGET', KEYS[1], 'epoch', unpack(ARGV, 6))) do
    table.insert(parts, epoch or '')
  end
  return table.concat(parts, '.')
end
"""
_LOOK_UP = f"""{_PRELUDE}
redis.call('HSETNX', KEYS[1], 'epoch', ARGV[3])
redis.call('PEXPIRE', KEYS[1], ttl + {_EPOCH_GRACE_MILLISECONDS})
local is_fresh = tonumber(redis.call('ZSCORE', KEYS[3], key) or 0) > now
return {{epoch_token(), is_fresh and redis.call('HGET', KEYS[2], key)}}
"""
_PUT = f"""{_PRELUDE}
local entry, max_bytes = ARGV[4], tonumber(ARGV[5])
local function size(length) return length + 200 end
local function drop(old)
  local length = redis.call('HSTRLEN', KEYS[2], old)
  if redis.call('HDEL', KEYS[2], old) == 1 then
    redis.call('HINCRBY', KEYS[2], 'bytes', -size(length))
  end
  redis.call('ZREM', KEYS[3], old)
end
if epoch_token() ~= ARGV[3] or size(#entry) > max_bytes then return end
if redis.call('EXISTS', KEYS[3]) == 0 then redis.call('UNLINK', KEYS[2]) end
drop(key)
redis.call('HSET', KEYS[2], key, entry)
redis.call('HINCRBY', KEYS[2], 'bytes', size(#entry))
local expired = redis.call('ZRANGE', KEYS[3], 0, now, 'BYSCORE', 'LIMIT', 0, 64)
for _, old in ipairs(expired) do drop(old) end
while tonumber(redis.call('HGET', KEYS[2], 'bytes')) > max_bytes do
  local oldest = redis.call('ZRANGE', KEYS[3], 0, 0)[1]
  if not oldest then break end
  drop(oldest)
end
redis.call('ZADD', KEYS[3], now + ttl, key)
redis.call('PEXPIRE', KEYS[2], ttl)
redis.call('PEXPIRE', KEYS[3], ttl)
"""
_INVALIDATE = """
if #ARGV == 1 then return redis.call('UNLINK', unpack(KEYS)) end
if redis.call('EXISTS', KEYS[1]) == 1 then
  for i = 2, #ARGV do redis.call('HSET', KEYS[1], ARGV[i], ARGV[1]) end
end
"""
_LOCK = "return redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])"
_UNLOCK = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class ValkeyStore:
    def __init__(self, valkey: ValkeyClient) -> None:
        self._owner_id = create_epoch()
        sources = (_LOOK_UP, _PUT, _INVALIDATE, _LOCK, _UNLOCK)
        self._scripts = {source: valkey.register_script(source) for source in sources}

    async def look_up(self, key: CacheKey) -> tuple[bytes, bytes | None]:
        epoch_token, entry = await self._run_entry_script(_LOOK_UP, key, create_epoch(), b"")
        return epoch_token, entry

    async def put(self, key: CacheKey, epoch_token: bytes, entry: bytes) -> None:
        await self._run_entry_script(_PUT, key, epoch_token, entry)

    async def invalidate(self, tenant: str, tags: tuple[str, ...]) -> None:
        arguments: LuaArguments = (create_epoch(), *get_tag_slots(tags))
        await self._run_script(_INVALIDATE, _get_tenant_keys(tenant), arguments)

    async def try_lock(self, name: bytes, ttl_seconds: float) -> bool:
        arguments = (self._owner_id, _to_milliseconds(ttl_seconds))
        return bool(await self._run_script(_LOCK, [f"warmfleet:claim:{name.hex()}"], arguments))

    async def unlock(self, name: bytes) -> None:
        await self._run_script(_UNLOCK, [f"warmfleet:claim:{name.hex()}"], [self._owner_id])

    async def _run_entry_script(
        self, source: str, key: CacheKey, epoch: bytes, entry: bytes
    ) -> Any:
        ttl, slots = _to_milliseconds(key.partition.ttl_seconds), get_tag_slots(key.tags)
        arguments: LuaArguments = (key.digest, ttl, epoch, entry, key.partition.max_bytes, *slots)
        return await self._run_script(source, _get_tenant_keys(key.partition.tenant), arguments)

    async def _run_script(self, source: str, keys: list[str], arguments: LuaArguments) -> Any:
        try:
            return await self._scripts[source](keys, arguments)
        except ValkeyDownError as error:
            raise CacheStoreError(str(error)) from None


def _get_tenant_keys(tenant: str) -> list[str]:
    return [f"warmfleet:{kind}:{tenant}" for kind in ("epochs", "answers", "expiry")]


def _to_milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
