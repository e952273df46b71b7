"""Validates the config's `aliases`, and flattens each to the shares of its models. No I/O."""

import re
from collections import defaultdict
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

type AliasSettings = Mapping[str, str | Mapping[str, float]]


class Alias(NamedTuple):
    name: str
    """As the config has it, with any `*`."""
    shares: Mapping[str, float]
    """By served name or cascade. They sum to 1, and may be 0."""


class AliasTable:
    def __init__(self, settings: AliasSettings) -> None:
        """Raises ValueError for a loop, or for weights that sum to 0."""
        shares = _flatten_aliases(settings)
        aliases = [Alias(name, shares[name]) for name in settings]
        self.exact = {alias.name: alias for alias in aliases if "*" not in alias.name}
        # The most literal characters win. Then the name, because Helm sorts a map's keys.
        aliases.sort(key=lambda alias: (-len(alias.name.replace("*", "")), alias.name))
        self._wildcards = [(_compile_wildcard(a.name), a) for a in aliases if "*" in a.name]
        self.sides = [(alias.name, target) for alias in aliases for target in alias.shares]

    def find_alias(self, name: str, *, is_served: bool) -> Alias | None:
        """An exact alias overrides a served name, and a served name overrides a wildcard."""
        if (alias := self.exact.get(name)) or is_served:
            return alias
        return next((alias for pattern, alias in self._wildcards if pattern.fullmatch(name)), None)


def _compile_wildcard(pattern: str) -> re.Pattern[str]:
    """Atomic groups keep the match linear in the length of the client's name."""
    first, *middle, last = map(re.escape, pattern.split("*"))
    return re.compile(first + "".join(f"(?>.*?{text})" for text in middle) + f".*{last}", re.DOTALL)


def _flatten_aliases(settings: AliasSettings) -> dict[str, dict[str, float]]:
    weights = {name: {t: 1.0} if isinstance(t, str) else t for name, t in settings.items()}
    graph = {}
    for name, targets in weights.items():
        if not sum(targets.values()):
            raise ValueError(f"aliases.{name}: Expected weights whose sum is greater than 0")
        if wildcard := next((target for target in targets if "*" in target), None):
            raise ValueError(f"aliases.{name}: Expected a target without `*`, got `{wildcard}`")
        # As one of several targets, the alias's own name is the served model that it overrides.
        graph[name] = [t for t in targets if t in weights and (t != name or len(targets) == 1)]
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        loop = error.args[1][::-1]
        raise ValueError(f"aliases.{loop[0]}: Expected no loop, got {' -> '.join(loop)}") from None
    flattened: dict[str, dict[str, float]] = {}
    for name in order:
        shares, total = defaultdict[str, float](float), sum(weights[name].values())
        for target, weight in weights[name].items():
            for model, share in flattened.get(target, {target: 1.0}).items():
                shares[model] += share * weight / total
        flattened[name] = dict(shares)
    return flattened
