"""The routing state, the role and the health of a replica, as `/status` names them."""

from enum import Enum, StrEnum, auto


class ReplicaState(Enum):
    """Which requests the router sends to a replica."""

    WARMING = "warming"
    """Warm-up requests, and client requests only while others are queued."""
    SERVING = "serving"
    DRAINING = "draining"
    """No new conversations."""
    DOWN = "down"
    """None. Its index entries are kept, because its cache may survive."""


class ReplicaRole(StrEnum):
    """A replica's part in prefill/decode disaggregation."""

    PREFILL = auto()
    DECODE = auto()
    BOTH = auto()
    """Takes no part: it has no KV connector for the transfer."""


class HealthState(StrEnum):
    """What the router has observed of a replica. `fleet/health.py` has the transitions."""

    HEALTHY = auto()
    DOWN = auto()
    HUNG = auto()
    DRAINING = auto()
    OVERLOADED = auto()
    MISCONFIGURED = auto()
    SLOW = auto()
