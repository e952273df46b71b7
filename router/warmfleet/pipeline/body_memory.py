"""Bounds the memory that the bodies of active requests take together."""

from warmfleet.pipeline.context import RequestContext
from warmfleet.protocol.errors import LocalReplyError

_NEGLIGIBLE_REWRITE_BYTES = 4096
"""Every request gains a salt and a few small fields, which are not counted."""


class BodyMemoryLimiter:
    def __init__(self) -> None:
        self.num_bytes = 0
        self._bytes_by_tenant: dict[tuple[str, str], int] = {}

    def reserve(self, context: RequestContext, num_bytes: int, max_bytes: int) -> None:
        """Counts `num_bytes` until `release`. Raises LocalReplyError."""
        tenant_bytes = self._add_bytes(context, num_bytes)
        # A tenant may hold no more than it leaves free, so a lighter tenant always has room.
        if tenant_bytes > max_bytes - self.num_bytes:
            raise LocalReplyError(
                429,
                f"Too many large requests are open: this caller's bodies take {tenant_bytes} "
                f"bytes, more than is left of the held_bytes limit of {max_bytes}.",
                retry_after=1,
            )

    def reserve_rewritten(self, context: RequestContext, num_bytes: int, max_bytes: int) -> None:
        """Rewritten fields are held in addition to the original body."""
        if num_bytes > _NEGLIGIBLE_REWRITE_BYTES:
            self.reserve(context, num_bytes, max_bytes)

    def release(self, context: RequestContext) -> None:
        if context.held_bytes:
            self._add_bytes(context, -context.held_bytes)

    def _add_bytes(self, context: RequestContext, num_bytes: int) -> int:
        """Returns the total of the request's tenant."""
        assert context.tenant is not None
        identity = context.tenant.identity
        context.held_bytes += num_bytes
        self.num_bytes += num_bytes
        if tenant_bytes := self._bytes_by_tenant.pop(identity, 0) + num_bytes:
            self._bytes_by_tenant[identity] = tenant_bytes
        return tenant_bytes
