"""The router's watches against a real API server, through a proxy that can stall or disconnect."""

import asyncio
import contextlib

import pytest
from yarl import URL

from support.routers import wait_until
from warmfleet.api.states import ReplicaState
from warmfleet.fleet.discovery.watches import watch_endpoints, watch_secret

RESYNC_SECONDS = 3


class FaultyTcpProxy:
    """A TCP proxy. A stalled connection stays open, but forwards no more data."""

    def __init__(self, target):
        self.is_disconnected = False
        self._target = target
        self._clients = set()
        self._stalled = set()

    def stall(self):
        self._stalled |= self._clients

    def disconnect(self):
        self.is_disconnected = True
        for client in self._clients:
            client.close()

    async def relay(self, reader, writer):
        async def copy_stream(source, sink):
            with contextlib.closing(sink), contextlib.suppress(OSError):
                while data := await source.read(65536):
                    if writer not in self._stalled:
                        sink.write(data)

        if self.is_disconnected:
            return writer.close()
        self._clients.add(writer)
        server_reader, server_writer = await asyncio.open_connection(
            self._target.host, self._target.port
        )
        return await asyncio.gather(
            copy_stream(reader, server_writer), copy_stream(server_reader, writer)
        )


@pytest.fixture
async def proxy(namespace, monkeypatch, tmp_path):
    server = URL(namespace.kubectl("config", "view", "-o", "jsonpath={..server}"))
    proxy = FaultyTcpProxy(server)  # Same host, so that the certificate matches.
    listener = await asyncio.start_server(proxy.relay, server.host)
    relayed = server.with_port(listener.sockets[0].getsockname()[1])
    kubeconfig = tmp_path / "kubeconfig"
    original = namespace.cluster.control_plane.kubeconfig.read_text()
    kubeconfig.write_text(original.replace(str(server), str(relayed)))
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))

    yield proxy
    proxy.disconnect()
    listener.close()


@contextlib.asynccontextmanager
async def run_in_background(watch):
    task = asyncio.create_task(watch)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


class UnscheduledPods:
    """Pods that are never scheduled, and whose status the test writes."""

    def __init__(self, namespace):
        self._request = namespace.cluster.request
        self._path = f"/api/v1/namespaces/{namespace.name}/pods"

    def add(self, name, ip, app="vllm"):
        spec = {"schedulerName": "none", "containers": [{"name": "vllm", "image": "vllm"}]}
        metadata = {"name": name, "labels": {"app": app}}
        created = self._request("POST", self._path, {"metadata": metadata, "spec": spec})
        self.set_status(name, ip)
        return created["metadata"]["uid"]

    def set_status(self, name, ip, ready=True):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"podIP": ip, "podIPs": ip and [{"ip": ip}], "conditions": conditions}
        self._request("PATCH", f"{self._path}/{name}/status", {"status": status})

    def delete(self, name):
        self._request("DELETE", f"{self._path}/{name}")


async def test_endpoints_track_pods_through_stalled_and_disconnected_watches(namespace, proxy):
    pods, reports = UnscheduledPods(namespace), []

    def get_endpoints():
        return {endpoint.name: endpoint for endpoint in reports[-1]} if reports else {}

    for name, ip in {"a": "10.1.0.1", "b": "fd00::2", "c": "10.1.0.3", "d": "10.1.0.4"}.items():
        pods.add(name, ip)
    pods.add("other", "10.1.0.9", app="other")
    async with run_in_background(
        watch_endpoints(
            namespace.name, "app=vllm", None, reports.append, resync_seconds=RESYNC_SECONDS
        )
    ):
        await wait_until(lambda: list(get_endpoints()) == ["a", "b", "c", "d"], 60)
        assert get_endpoints()["b"].url == "http://[fd00::2]:8000"

        before = get_endpoints()["a"]
        pods.set_status("a", "10.1.0.1", ready=False)
        await wait_until(lambda: get_endpoints()["a"].state is ReplicaState.DOWN, 60)
        pods.set_status("a", "10.1.0.1")
        await wait_until(lambda: get_endpoints()["a"] == before, 60)

        pods.set_status("d", None)
        await wait_until(lambda: "d" not in get_endpoints(), 60)

        proxy.stall()
        pods.delete("c")
        await wait_until(lambda: "c" not in get_endpoints(), 60)

        proxy.disconnect()
        reported = len(reports)
        pods.delete("b")
        pods.delete("a")
        uid = pods.add("a", "10.1.0.1")
        await asyncio.sleep(RESYNC_SECONDS)
        assert len(reports) == reported
        proxy.is_disconnected = False
        await wait_until(lambda: [(m.name, m.uid) for m in reports[-1]] == [("a", uid)], 60)


async def test_secret_is_reported_on_creation_change_and_resync(namespace, proxy):
    def write(name, text):
        secret = {"metadata": {"name": name}, "stringData": {"config.yaml": text}}
        namespace.apply({"apiVersion": "v1", "kind": "Secret", **secret})

    seen = []
    write("another", "not this")
    async with run_in_background(
        watch_secret(
            namespace.name, "config", "config.yaml", seen.append, resync_seconds=RESYNC_SECONDS
        )
    ):
        write("config", "één")
        await wait_until(lambda: len(seen) >= 2, 60)
        assert set(seen) == {"één".encode()}
        write("config", "two")
        await wait_until(lambda: seen[-1] == b"two", 60)
