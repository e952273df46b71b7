"""The Pod labels and conventions through which the operator directs the routers."""

from collections.abc import Mapping
from enum import StrEnum

STATE_LABEL = "warmfleet.io/state"
REVISION_ANNOTATION = "warmfleet.io/model-revision"
TEMPLATE_LABEL = "warmfleet.io/template"
ROLE_LABEL = "warmfleet.io/role"
"""A `ReplicaRole` value. A Pod without the label has the role `both`."""
VLLM_PORT = 8000
P2P_PORT_NAME = "p2p"
"""The container port of vLLM's side channel for peer pulls."""
CLOSING_SECONDS = 5
"""How long before a Pod's SIGTERM the routers stop sending requests to it."""


class PodState(StrEnum):
    """The value of `STATE_LABEL`: the routing state that the operator requests."""

    WARMING = "warming"
    SERVING = "serving"
    DRAINING = "draining"
    CLOSED = "closed"
    """Gets no new requests, and is deleted once its running requests have finished."""

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> PodState:
        return next((state for state in cls if state == labels.get(STATE_LABEL)), cls.SERVING)
