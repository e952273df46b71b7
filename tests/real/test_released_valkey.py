"""Routers of both releases share one Valkey, so its keys and cache entries must not change."""

import hmac
import time

import msgspec

from released.harness import (
    FILES,
    assert_snapshot,
    build_chat,
    poll_until,
    read_released_file,
    run_router_process,
)
from support.valkey import run_valkey_server

CACHE_HEADERS = {"X-Warmfleet-Permissions": "staff", "X-Warmfleet-Data-Version": "7"}


async def test_valkey_keys_and_released_response_cache_entry(tmp_path):
    with run_valkey_server() as valkey:
        client = valkey.client
        async with run_router_process(
            tmp_path, f"--config={FILES / 'config.yaml'}", WARMFLEET_VALKEY_URL=valkey.url
        ) as router:
            body = build_chat("Hello", max_tokens=2)
            headers = CACHE_HEADERS | {"X-Warmfleet-Tags": "docs"}
            with client.monitor() as monitor:

                async def store_entry():
                    # The router skips a Valkey that is slow, as on a loaded machine.
                    await router.chat("sk-acme", body)
                    await router.chat("sk-cached", body, headers)
                    entries = client.hgetall("warmfleet:answers:cached")
                    entries.pop(b"bytes", None)
                    has_limits = client.exists("warmfleet:routers", "warmfleet:buckets:acme") == 2
                    return has_limits and entries

                [(key, entry)] = (await poll_until(store_entry)).items()
                client.echo("end")
                names = set()
                while (command := monitor.next_command()["command"]) != "ECHO end":
                    words = command.split()
                    names |= {word[:80] for word in words if word.startswith("warmfleet:")}
            assert_snapshot("valkey-keys", [*names, f"cache key {key.hex()}"])

            # The MAC covers this server's run id and epoch, so the old entry needs a new one.
            fields = msgspec.msgpack.decode(read_released_file("cache-entry.msgpack", entry[32:]))
            data = msgspec.msgpack.encode([*fields[:-1], time.time() - 100])
            epoch = client.hget("warmfleet:epochs:cached", "epoch")
            epoch_token = b"%b.%b." % (str(client.info()["run_id"]).encode(), epoch)
            message = b"answer%b%b\n%b" % (key, epoch_token, data)
            mac = hmac.digest((FILES / "salt-secret").read_bytes(), message, "sha256")
            client.hset("warmfleet:answers:cached", key, mac + data)

            async def get_cached_response():
                response = await router.chat("sk-cached", body, headers)
                return "X-Warmfleet-Answer" in response.headers and response

            response = await poll_until(get_cached_response)
            assert int(response.headers["Age"]) >= 100
            assert await response.json() == msgspec.json.decode(fields[0])

            await router.post("/v1/answers/invalidate", "sk-cached", {"tags": ["docs"]})
            epoch_fields = [field.decode() for field in client.hkeys("warmfleet:epochs:cached")]
            assert_snapshot("valkey-epoch-fields", epoch_fields)
