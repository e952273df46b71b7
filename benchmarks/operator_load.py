"""The operator's CPU and memory against a real API server, by fleet count and size. Needs root.

The Pods never run: this script reports them ready, and serves the routers' /status.
"""

import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import click
import msgspec
import psutil
import router_processes

from support.cluster import Cluster, ClusterNamespace, poll_until
from support.cluster_host import NODE_IP, enter_network
from support.fake_cluster import make_router_status, make_zeroed
from warmfleet.api.status import ReplicaStatus
from warmfleet_loadtest.report.tables import TextTable
from warmfleet_loadtest.report.terminal import print_report
from warmfleet_operator.spec import API_VERSION, PLURAL

_ROUTERS = 3
_PHASE_SECONDS = 10
_UNSCHEDULED = {"schedulerName": "none"}


class StatusHandler(BaseHTTPRequestHandler):
    body = b""
    request_count = 0

    def do_GET(self) -> None:
        StatusHandler.request_count += 1
        body = self.body
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class FleetLoadGenerator:
    def __init__(self, namespace: ClusterNamespace, number: int, size: int) -> None:
        self._namespace, self._request = namespace, namespace.cluster.request
        self._fleet_count, self._size = number, size
        self._pods = f"/api/v1/namespaces/{namespace.name}/pods"
        self._fleets = f"/apis/{API_VERSION}/namespaces/{namespace.name}/{PLURAL}"

    def add_routers(self, port: int) -> None:
        StatusHandler.body = _encode_router_status([])
        ports = [{"name": "admin", "containerPort": port}]
        spec = {"containers": [{"name": "router", "image": "i", "ports": ports}], **_UNSCHEDULED}
        for name in (f"router-{number}" for number in range(_ROUTERS)):
            metadata = {"name": name, "labels": {"app": "router"}}
            self._request("POST", self._pods, {"metadata": metadata, "spec": spec})
            self._report_ready(name)

    def create(self) -> None:
        spec = {"model": "m", "image": "i", "replicas": self._size}
        spec |= {"podTemplate": {"spec": _UNSCHEDULED}}
        for number in range(self._fleet_count):
            fleet = {"metadata": {"name": f"fleet{number}"}, "spec": spec}
            self._request(
                "POST", self._fleets, {"apiVersion": API_VERSION, "kind": "VLLMFleet"} | fleet
            )
        poll_until(
            lambda: len(self._list_engine_metadata()) == self._fleet_count * self._size, timeout=600
        )

    def activate_pods(self) -> None:
        engines = self._list_engine_metadata()
        StatusHandler.body = _encode_router_status(engines)
        for metadata in engines:
            self._report_ready(metadata["name"])
        poll_until(lambda: self._count_serving_pods() == len(engines), timeout=600)

    def wait_idle(self) -> None:
        time.sleep(_PHASE_SECONDS)

    def patch_one_pod_repeatedly(self) -> None:
        for number in range(4 * _PHASE_SECONDS):
            change = {"metadata": {"annotations": {"changes": str(number)}}}
            self._request("PATCH", f"{self._pods}/fleet0-0", change)
            time.sleep(0.25)

    def _list_engine_metadata(self) -> list[dict]:
        return [pod["metadata"] for pod in self._namespace.list_pods("warmfleet.io/fleet")]

    def _count_serving_pods(self) -> int:
        fleets = self._request("GET", self._fleets)["items"]
        return sum(fleet.get("status", {}).get("servingReplicas", 0) for fleet in fleets)

    def _report_ready(self, name: str) -> None:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": now}
        status = {"podIP": NODE_IP, "conditions": [ready]}
        self._request("PATCH", f"{self._pods}/{name}/status", {"status": status})


def _encode_router_status(pods: list[dict]) -> bytes:
    """A status in which every Pod is warmed."""
    fields = {"server": "", "state": "warming", "problem": None, "step_times": {}}
    fields |= {"has_events": True, "warmed": True}
    ranks = [make_zeroed(ReplicaStatus, name=pod["name"], uid=pod["uid"], **fields) for pod in pods]
    status = make_router_status(*ranks, exact_tokens=True)
    return msgspec.json.encode(msgspec.structs.replace(status, unreachable={}))


@contextmanager
def _run_operator(namespace: ClusterNamespace) -> Iterator[psutil.Process]:
    command = [router_processes.WARMFLEET, "operator", f"--namespace={namespace.name}"]
    command += ["--router-selector=app=router"]
    lease = f"/apis/coordination.k8s.io/v1/namespaces/{namespace.name}/leases/warmfleet-operator"
    with subprocess.Popen(command, env=namespace.env, stderr=subprocess.DEVNULL) as process:
        try:
            poll_until(lambda: namespace.cluster.request("GET", lease))
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def _measure_phase(operator: psutil.Process, phase: Callable[[], None]) -> str:
    def read_counters() -> tuple[float, float, float]:
        return (
            time.monotonic(),
            sum(operator.cpu_times()[:2]),
            StatusHandler.request_count / _ROUTERS,
        )

    before = read_counters()
    phase()
    seconds, cpu, polls = (now - then for now, then in zip(read_counters(), before, strict=True))
    return f"{seconds:.1f} s, {cpu:.2f} s, {polls:.0f}"


def measure_operator(cluster: Cluster, port: int, number: int, size: int) -> dict[str, str]:
    namespace = ClusterNamespace(cluster, f"load-{number}-{size}").__enter__()
    fleets = FleetLoadGenerator(namespace, number, size)
    fleets.add_routers(port)
    phases = {
        "Creating the Pods": fleets.create,
        "From ready to serving": fleets.activate_pods,
        "At rest": fleets.wait_idle,
        "One Pod keeps changing": fleets.patch_one_pod_repeatedly,
    }
    with _run_operator(namespace) as operator:
        cells = {name: _measure_phase(operator, phase) for name, phase in phases.items()}
        return cells | {"Memory": f"{operator.memory_info().rss / 1e6:.0f} MB"}


@click.command(context_settings={"show_default": True})
@click.option(
    "--fleets",
    "shapes",
    type=(int, int),
    default=[(1, 8), (1, 80), (10, 8)],
    multiple=True,
    metavar="NUMBER SIZE",
    help="Repeatable.",
)
def main(shapes: tuple[tuple[int, int], ...]) -> None:
    """Measure the operator while it creates and reconciles NUMBER fleets of SIZE Pods."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory)) as cluster,
        enter_network(cluster.network),
        ThreadingHTTPServer((NODE_IP, 0), StatusHandler) as server,
    ):
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        admin = ClusterNamespace(cluster, "default")
        subprocess.run(
            [router_processes.WARMFLEET, "operator", "apply-crd"], env=admin.env, check=True
        )
        admin.kubectl("wait", "--for=condition=Established", "crd", "--all")
        columns = [measure_operator(cluster, server.server_port, *shape) for shape in shapes]
        server.shutdown()
    title = "The operator: elapsed time, CPU time, and polls of each router"
    headers = ["Fleets x Pods", *(f"{number} x {size}" for number, size in shapes)]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_report([TextTable(title, headers, rows)], [])


if __name__ == "__main__":
    main()
