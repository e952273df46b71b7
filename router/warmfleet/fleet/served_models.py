"""The model names that requests can use, and the pools that serve each. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from warmfleet.api.states import ReplicaState
from warmfleet.fleet.pool import ModelPool
from warmfleet.fleet.replica import UpstreamReplica
from warmfleet.fleet.scrape import ModelCard
from warmfleet.prompts.block_hashes import hash_bytes


@dataclass(frozen=True, slots=True)
class ServedModel:
    """A served name or LoRA adapter within one pool."""

    name: str
    pool: ModelPool
    adapter: str | None
    allowed_replicas: frozenset[str] | None
    """The replicas that serve it. None means the whole pool."""
    max_model_len: int | None
    """The longest context among those replicas."""
    entry: dict[str, Any]
    """Its `/v1/models` entry, from the replica with that context."""
    roots: frozenset[str | None]
    """Each replica's `root` for it. There are several while its source is being replaced."""

    @property
    def identity(self) -> tuple[object, ...]:
        """Changes whenever the weights are known to, even part way through a rollout."""
        revisions = {replica.endpoint.revision for replica in self.pool.replicas.values()}
        weights = (self.pool.card.root, *sorted(self.roots, key=str), self.pool.settings.revision)
        return (self.name, *weights, *sorted(revisions))


def index_served_models(pools: Iterable[ModelPool]) -> dict[str, list[ServedModel]]:
    """Return each name's models, the longest context first.

    The order never depends on that of the replicas. Base models come before adapters, because
    clients often take the first entry of `/v1/models`.
    """
    models = [model for pool in pools for model in _iter_pool_models(pool)]
    models.sort(key=lambda m: (bool(m.adapter), m.pool.model, m.name != m.pool.model, m.name))
    models_by_name: dict[str, list[ServedModel]] = {}
    for model in models:
        models_by_name.setdefault(model.name, []).append(model)
    for same_name in models_by_name.values():
        same_name.sort(key=lambda model: -(model.max_model_len or 0))
    return models_by_name


def rank_by_affinity(models: Sequence[ServedModel], affinity_key: bytes) -> list[ServedModel]:
    """Order the pools of one name by rendezvous hashing, weighted by their serving replicas.

    Requests with the same `affinity_key` prefer the same pool on every router.
    """

    def get_score(model: ServedModel) -> tuple[bool, float]:
        replicas = list(model.pool.iter_available(model.allowed_replicas))
        weight = sum(replica.state is ReplicaState.SERVING for replica in replicas)
        uniform = ((hash_bytes(model.pool.model.encode() + affinity_key) >> 12) + 0.5) / 2**52
        return bool(replicas), -weight / math.log(uniform)

    return sorted(models, key=get_score, reverse=True)


def _iter_pool_models(pool: ModelPool) -> Iterator[ServedModel]:
    cards_by_name: defaultdict[str, dict[UpstreamReplica, ModelCard]] = defaultdict(dict)
    for replica in pool.replicas.values():
        for card in replica.model_list.entries:
            cards_by_name[card.id][replica] = card
    for name, cards in cards_by_name.items():
        longest = max(cards, key=lambda replica: (replica.max_model_len or 0, replica.name))
        is_everywhere = len(cards) == len(pool.replicas)
        yield ServedModel(
            name,
            pool,
            adapter=name if cards[longest].parent else None,
            allowed_replicas=None if is_everywhere else frozenset(r.name for r in cards),
            max_model_len=longest.max_model_len,
            entry=longest.model_list.entries[cards[longest]],
            roots=frozenset(card.root for card in cards.values()),
        )
