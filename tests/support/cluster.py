"""A real Kubernetes control plane for tests, with RBAC, Helm, and Pods run as processes.

A test that uses the `namespace` fixture runs in the cluster's network namespace: it can reach the
API server, Pods and Services by address, and nothing else.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import signal
import subprocess
import threading
import time
from importlib.metadata import version

import pytest

from support.cluster_control_plane import ControlPlane
from support.cluster_host import (
    NODE_IP,
    REPOSITORY_ROOT,
    TOOLS_DIRECTORY,
    create_network,
    enter_network,
    set_up_node,
)
from support.kubelet import Kubelet
from support.kubelet_sandbox import ContainerImage

CHART_DIRECTORY = REPOSITORY_ROOT / "charts/warmfleet"
WARMFLEET_IMAGE = f"warmfleet:{version('warmfleet')}"
NODES = ("node-a", "node-b")

_namespace_numbers = itertools.count(1)


class CommandError(AssertionError):
    pass


def run_tool(program, *arguments, stdin=None, env=None):
    """Returns the stdout of helm or kubectl. On failure, raises CommandError with its output."""
    command = [TOOLS_DIRECTORY / program, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=env)
    if result.returncode != 0:
        raise CommandError(f"{program} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def poll_until(condition, timeout=120):
    """The first true value of `condition()`. An AssertionError counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = condition()
            assert result, f"still false after {timeout} s"
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
        else:
            return result


def is_ready(pod):
    conditions = {c["type"]: c["status"] for c in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.network = create_network()
        self.control_plane = ControlPlane(directory)
        self.images = {}
        """The images that can be pulled, by reference."""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        with enter_network(self.network):
            self._thread.start()
        self._run_in_loop(self._start())
        return self

    def __exit__(self, *_):
        self._run_in_loop(self.kubelet.stop())
        self._run_in_loop(self.control_plane.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self.network.close()

    def set_gpus(self, *counts):
        """Set each node's GPU count, and uncordon it. A test starts with 8 and 8."""
        for node, count in zip(NODES, counts, strict=True):
            capacity = {
                "cpu": "1000",
                "memory": "10Ti",
                "ephemeral-storage": "100Ti",
                "pods": "250",
                "nvidia.com/gpu": str(count),
            }
            status = {"capacity": capacity, "allocatable": capacity}
            self.request("PATCH", f"/api/v1/nodes/{node}/status", {"status": status})
            self.request("PATCH", f"/api/v1/nodes/{node}", {"spec": {"unschedulable": False}})

    @contextlib.contextmanager
    def simulate_api_outage(self):
        """Kill the API server, and start it again afterwards. Pods keep running."""
        self._run_in_loop(self.control_plane.stop_api_server())
        try:
            yield
        finally:
            self._run_in_loop(self.control_plane.start_api_server())

    def request(self, method, path, body=None):
        """A request to the API server as admin, which is faster than kubectl. None if not found."""
        return self._run_in_loop(self.kubelet.request(method, path, body))

    def _run_in_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=240)

    async def _start(self):
        await set_up_node()
        await self.control_plane.start()
        self.kubelet = Kubelet(self.control_plane.api, self.directory, self.images)
        await self.kubelet.start()
        for name in NODES:
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            status = {"addresses": [{"type": "InternalIP", "address": NODE_IP}]}
            node = {"metadata": metadata, "status": status}
            await self.kubelet.request("POST", "/api/v1/nodes", node)


class ClusterNamespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self.directory = cluster.directory / name
        self.directory.mkdir()
        self.env = {
            "PATH": f"{TOOLS_DIRECTORY}:{os.environ['PATH']}",
            "HOME": str(cluster.directory),
            "KUBECONFIG": str(cluster.control_plane.kubeconfig),
        }
        self._api_path = f"/api/v1/namespaces/{name}"

    def kubectl(self, *arguments, stdin=None):
        return run_tool("kubectl", "-n", self.name, *arguments, stdin=stdin, env=self.env)

    def helm(self, *arguments, values=None):
        flags = ("--values", "-") if values else ()
        stdin = json.dumps(values)
        return run_tool("helm", *arguments, *flags, "-n", self.name, stdin=stdin, env=self.env)

    def install(self, values, *flags, release="warmfleet"):
        """Install or upgrade the chart, and return Helm's output."""
        return self.helm("upgrade", "--install", release, CHART_DIRECTORY, *flags, values=values)

    def apply(self, *manifests):
        items = {"apiVersion": "v1", "kind": "List", "items": manifests}
        return self.kubectl("apply", "--filename", "-", stdin=json.dumps(items))

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output", "json"))

    def list_pods(self, selector=""):
        return self.cluster.request("GET", f"{self._api_path}/pods?labelSelector={selector}")[
            "items"
        ]

    def wait_for_ready_pods(self, selector, count, timeout=120):
        """Wait until `selector` matches exactly `count` Pods, all ready."""

        def get_ready_pods():
            pods = self.list_pods(selector)
            readiness = {pod["metadata"]["name"]: is_ready(pod) for pod in pods}
            assert list(readiness.values()) == [True] * count, f"{selector}: {readiness}"
            return [pods]

        return poll_until(get_ready_pods, timeout)[0]

    def read_secret(self, name):
        data = self.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def get_service_url(self, name, port):
        """The Service's ClusterIP URL. Each connection goes to a random ready Pod."""
        return f"http://{self.get('service', name)['spec']['clusterIP']}:{port}"

    def read_logs(self, pod_name):
        """The output of every Pod that has had this name."""
        return (self.directory / f"{pod_name}.log").read_text()

    def kill(self, pod_name, signal_number=signal.SIGKILL):
        """Signal a Pod's process directly. If it exits, the kubelet restarts it."""
        uid = self.cluster.request("GET", f"{self._api_path}/pods/{pod_name}")["metadata"]["uid"]
        for container in self.cluster.kubelet.pods[uid].containers:
            container.send_signal(signal_number)

    def __enter__(self):
        self.cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        poll_until(lambda: self.cluster.request("GET", f"{self._api_path}/serviceaccounts/default"))
        return self

    def __exit__(self, *_):
        """Print Pods, Events and logs, which pytest shows on failure, then delete every Pod."""
        print(self.kubectl("get", "pods,events", "--output", "wide"))
        for log in sorted(self.directory.glob("*.log")):
            print(f"--- {log}", *log.read_text(errors="replace").splitlines()[-30:], sep="\n")
        # Nothing new can start in a namespace that is being deleted.
        self.cluster.request("DELETE", self._api_path)
        self.cluster.request("DELETE", f"{self._api_path}/pods", {"gracePeriodSeconds": 0})
        poll_until(lambda: not self.list_pods())


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    assert TOOLS_DIRECTORY.exists(), "Run scripts/install-kubernetes.sh first."
    with Cluster(tmp_path_factory.mktemp("cluster")) as started_cluster:
        yield started_cluster


@pytest.fixture
def namespace(cluster):
    cluster.set_gpus(8, 8)
    cluster.images.clear()
    # The network has no external route, so make downloads fail immediately.
    env = {"HF_HUB_OFFLINE": "1", "HOME": "/tmp", "PYTHONUNBUFFERED": "1"}
    cluster.images[WARMFLEET_IMAGE] = ContainerImage(["warmfleet"], env, user=65532)
    with (
        enter_network(cluster.network),
        ClusterNamespace(cluster, f"test-{next(_namespace_numbers)}") as test_namespace,
    ):
        yield test_namespace
