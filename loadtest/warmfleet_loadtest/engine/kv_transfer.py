"""Prefill/decode between simulated replicas, with the parameters of vLLM's NixlConnector.

No KV is sent. The side channel is one route on the prefill replica's HTTP port: a decode replica
deletes the lease of the pinned blocks, and the status says whether they were still there.
"""

from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp import web
from yarl import URL

from warmfleet_loadtest.engine.generation import GeneratedSequence
from warmfleet_loadtest.engine.request_params import RemotePrefillParams

LEASE_PATH = "/kv_leases"
_TIMEOUT = aiohttp.ClientTimeout(total=5)
"""A dead prefill replica delays vLLM's decode replica for this long."""


def build_transfer_fields(request: web.Request, sequence: GeneratedSequence) -> dict[str, Any]:
    """Return the fields that a remote prefill adds to its response."""
    if sequence.lease_id is None:
        return {}
    host, port, *_ = request.get_extra_info("sockname")
    params = {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_request_id": sequence.lease_id,
        "remote_host": host,
        "remote_port": port,
        "remote_num_tokens": sequence.prompt_tokens,
        "remote_prefill_cached_tokens": sequence.cached_tokens,
    }
    return {"kv_transfer_params": params}


async def delete_lease(params: RemotePrefillParams) -> bool:
    """Return whether the prefill replica responded, and still had the blocks pinned."""
    try:
        origin = URL.build(scheme="http", host=params.remote_host, port=params.remote_port)
        url = origin.with_path(f"{LEASE_PATH}/{quote(params.remote_request_id, '')}", encoded=True)
        async with aiohttp.request(
            "DELETE", url, timeout=_TIMEOUT, allow_redirects=False
        ) as response:
            return response.status == 204
    except aiohttp.ClientError, TimeoutError, ValueError:
        return False
