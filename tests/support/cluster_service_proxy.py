"""Replaces kube-proxy and DNS: forwards a Service's ClusterIP to one of its ready Pods."""

import asyncio
import contextlib
import random


class ServiceProxy:
    def __init__(self):
        self._services = {}
        self._slices = {}
        self._listeners = {}

    def build_hosts_file(self, namespace):
        lines = ["127.0.0.1 localhost"]
        for service in self._services.values():
            name, service_namespace = service["metadata"]["name"], service["metadata"]["namespace"]
            domains = [".svc.cluster.local", ".svc", ""]
            names = [f"{name}.{service_namespace}{domain}" for domain in domains]
            if service_namespace == namespace:
                names.append(name)
            lines.append(" ".join([_get_cluster_ip(service), *names]))
        return "\n".join(lines) + "\n"

    async def set_slices(self, slices):
        self._slices = slices

    async def set_services(self, services):
        self._services = {uid: s for uid, s in services.items() if _get_cluster_ip(s) != "None"}
        desired = {
            (_get_cluster_ip(service), port["port"]): (service["metadata"], port.get("name", ""))
            for service in self._services.values()
            for port in service["spec"]["ports"]
        }
        for address in self._listeners.keys() - desired.keys():
            self._listeners.pop(address).close()
        for address in desired.keys() - self._listeners.keys():
            self._listeners[address] = await asyncio.start_server(
                lambda *client, target=desired[address]: self._relay(*client, *target),
                *address,
                backlog=1024,
            )

    def _list_ready_endpoints(self, service, port_name):
        return [
            (endpoint["addresses"][0], port["port"])
            for endpoint_slice in self._slices.values()
            if any(
                owner["uid"] == service["uid"]
                for owner in endpoint_slice["metadata"].get("ownerReferences", ())
            )
            for port in endpoint_slice["ports"] or ()
            if port["name"] == port_name
            for endpoint in endpoint_slice["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]

    async def _relay(self, from_client, to_client, service, port_name):
        with contextlib.closing(to_client), contextlib.suppress(OSError):
            if endpoints := self._list_ready_endpoints(service, port_name):
                from_pod, to_pod = await asyncio.open_connection(*random.choice(endpoints))
                await asyncio.gather(
                    _copy_stream(from_client, to_pod), _copy_stream(from_pod, to_client)
                )


def _get_cluster_ip(service):
    return service["spec"].get("clusterIP", "None")


async def _copy_stream(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
            await writer.drain()
