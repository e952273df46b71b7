"""`POST /v1/answers/invalidate`: removes a tenant's entries from the response cache."""

from typing import Annotated

import msgspec

from warmfleet.pipeline.connection import BufferedResponse
from warmfleet.pipeline.context import RequestContext
from warmfleet.pipeline.services import PipelineServices
from warmfleet.protocol.errors import LocalReplyError, UnavailableError
from warmfleet.response_cache.store import CacheStoreError

type _Tag = Annotated[str, msgspec.Meta(pattern="^[^,]+$")]  # X-Warmfleet-Tags is comma-separated.


class _InvalidationRequest(msgspec.Struct, forbid_unknown_fields=True):
    tags: Annotated[tuple[_Tag, ...], msgspec.Meta(min_length=1, max_length=1000)] = ()


async def invalidate_responses(
    services: PipelineServices, context: RequestContext, data: bytes
) -> BufferedResponse:
    store = services.response_cache.store
    try:
        tags = msgspec.json.decode(data or b"{}", type=_InvalidationRequest).tags
        await store.invalidate(context.get_tenant().name, tuple(tag.strip() for tag in tags))
    except ValueError as error:
        message = f'Expected {{"tags": [TAG, ...]}}, or {{}} for all: {error}.'
        raise LocalReplyError(400, message) from None
    except CacheStoreError:
        raise UnavailableError("The cache store is down, so nothing was invalidated.") from None
    return BufferedResponse.from_json({"invalidated": tags or "all"})
