from support.cluster import cluster, namespace
from support.vllm import vllm_replicas

__all__ = ["cluster", "namespace", "vllm_replicas"]


def pytest_collection_modifyitems(items):
    """`vllm_replicas` stay up once started, and three more beside them exhaust 24 GB of memory."""
    own_replicas = {"replicas_without_events", "split_replicas"}
    items.sort(key=lambda item: own_replicas.isdisjoint(item.fixturenames))
