import msgspec
import pytest

from support.fake_cluster import make_fleet
from warmfleet_operator.disruption_budget import (
    DisruptionBudget,
    build_budget,
    compute_min_available,
)


@pytest.mark.parametrize(
    ("selector", "is_covered"),
    [
        (None, False),
        ({"matchLabels": {"warmfleet.io/fleet": "other"}}, False),
        ({"matchLabels": {"warmfleet.io/fleet": "f", "warmfleet.io/state": "serving"}}, True),
        ({"matchLabels": {"team": "a"}}, True),
        ({}, True),
    ],
)
def test_fleet_gets_a_budget_unless_another_selects_its_pods(selector, is_covered):
    fleet = make_fleet(maxUnavailable=2, podTemplate={"metadata": {"labels": {"team": "a"}}})
    other = msgspec.convert({"metadata": {}, "spec": {"selector": selector}}, DisruptionBudget)
    budget = build_budget(fleet, [other])
    assert (budget and budget["spec"]["maxUnavailable"]) == (None if is_covered else 2)


@pytest.mark.parametrize(
    ("pod_count", "serving_count", "expected"), [(9, 3, 8), (9, 2, 9), (12, 4, 11), (0, 0, 0)]
)
def test_groups_pod_may_be_evicted_only_while_every_replica_serves(
    pod_count, serving_count, expected
):
    fleet = make_fleet(replicas=3, nodes=3)
    budget = build_budget(fleet, [], compute_min_available(fleet.spec, pod_count, serving_count))
    assert budget["spec"]["minAvailable"] == expected
    assert budget["spec"]["selector"] == {"matchLabels": {"warmfleet.io/fleet": "f"}}
