"""The model names that fleets declare, which a router knows even while no replica serves them.

A fleet that scales to zero is "on demand". `/status` reports the age of its last request, from
which the operator starts a replica. The requests wait here, because there is no pool to queue in.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Any


@dataclass(frozen=True, slots=True)
class DeclaredModel:
    name: str
    base: str
    """The first served name of its fleet, which names the pool."""
    is_adapter: bool
    is_on_demand: bool

    def build_card(self) -> dict[str, Any]:
        """Its `/v1/models` entry. Only a replica knows `root` and `max_model_len`."""
        card = {"id": self.name, "object": "model", "created": 0, "owned_by": "vllm"}
        return card | {"parent": self.base if self.is_adapter else None}


class DeclaredModels:
    def __init__(self, is_served: Callable[[str], bool]) -> None:
        self.names: frozenset[str] = frozenset()
        self.on_demand: dict[str, DeclaredModel] = {}
        """By name, base models first."""
        self.is_pending = False
        """The fleets are watched, and have not been listed yet."""
        self._is_served = is_served
        self._on_demand_models: list[DeclaredModel] = []
        """Has a name once for each fleet that serves it."""
        self._requested_at: dict[str, float] = {}
        self._waiting_counts: Counter[str] = Counter()
        self._wakeups: dict[str, asyncio.Event] = {}

    def set_models(self, declared: Iterable[DeclaredModel]) -> None:
        models = sorted(declared, key=lambda model: (model.is_adapter, model.base))
        self.names, self.is_pending = frozenset(model.name for model in models), False
        self._on_demand_models = [model for model in models if model.is_on_demand]
        self.on_demand = {model.name: model for model in self._on_demand_models}
        self._requested_at = {k: at for k, at in self._requested_at.items() if k in self.on_demand}

    def is_waiting_for_replica(self, name: str) -> bool:
        return name in self.on_demand and not self._is_served(name)

    def record_request(self, name: str) -> None:
        if name in self.on_demand:
            self._requested_at[name] = monotonic()

    async def wait_for_replica(self, name: str) -> None:
        """Also returns if the fleet is deleted."""
        self._waiting_counts[name] += 1
        try:
            await self._wakeups.setdefault(name, asyncio.Event()).wait()
        finally:
            self._waiting_counts -= Counter([name])
            self.record_request(name)

    def release_waiting_requests(self) -> None:
        """Call it periodically."""
        for name in [name for name in self._wakeups if not self.is_waiting_for_replica(name)]:
            self._wakeups.pop(name).set()

    def get_request_ages(self) -> dict[str, float | None]:
        """The value of `FleetStatus.on_demand`."""
        now, ages = monotonic(), {model.base: math.inf for model in self._on_demand_models}
        for model in self._on_demand_models:
            age = now - self._requested_at.get(model.name, -math.inf)
            ages[model.base] = (
                0.0 if model.name in self._waiting_counts else min(age, ages[model.base])
            )
        return {base: None if age == math.inf else age for base, age in ages.items()}
