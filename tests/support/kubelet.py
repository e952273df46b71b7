"""A kubelet for tests. It runs each bound Pod from its spec, with sandboxes for containers."""

import asyncio
import contextlib
import json
import logging
import ssl

import aiohttp
from aiohttp import web

from support.cluster_host import NODE_IP
from support.cluster_service_proxy import ServiceProxy
from support.kubelet_pod import PodWorker

# The namespace is being deleted, the object is not found, or another Pod now has its name.
_OBJECT_GONE_STATUSES = (403, 404, 409, 422)


class Kubelet:
    def __init__(self, api, directory, images):
        self.api = api
        self.directory = directory
        self.images = images
        self.services = ServiceProxy()
        self.pods = {}
        self._tasks = set()

    async def start(self):
        await self._serve_logs()
        self._start_task(self._watch_objects("/api/v1/pods", self._set_pods))
        self._start_task(self._watch_objects("/api/v1/services", self.services.set_services))
        self._start_task(
            self._watch_objects(
                "/apis/discovery.k8s.io/v1/endpointslices", self.services.set_slices
            )
        )

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.services.set_services({})
        await self._log_server.cleanup()

    async def request(self, method, path, body=None):
        """The decoded response, or None if the object is gone. Retries during an outage."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        while True:
            try:
                async with self.api.request(method, path, json=body, headers=headers) as response:
                    return await response.json()
            except aiohttp.ClientResponseError as error:
                if error.status in _OBJECT_GONE_STATUSES:
                    return None
                if error.status < 429:
                    raise
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(0.5)

    async def _serve_logs(self):
        """The endpoint that the API server calls for `kubectl logs` and `helm test --logs`."""

        async def handle_logs(request):
            log = self.directory / "{namespace}/{pod}.log".format_map(request.match_info)
            return web.Response(body=log.read_bytes())

        app = web.Application()
        app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", handle_logs)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(self.directory / "tls.crt", self.directory / "tls.key")
        self._log_server = web.AppRunner(app)
        await self._log_server.setup()
        await web.TCPSite(self._log_server, NODE_IP, 10250, ssl_context=tls).start()

    async def _set_pods(self, manifests):
        for uid in self.pods.keys() - manifests.keys():
            self.pods.pop(uid).task.cancel()
        for uid, manifest in manifests.items():
            if uid not in self.pods and manifest["spec"].get("nodeName"):
                self.pods[uid] = pod = PodWorker(self, manifest)
                pod.task = self._start_task(pod.run())
            if uid in self.pods:
                self.pods[uid].update(manifest)

    async def _watch_objects(self, path, on_change):
        while True:
            listing = await self.request("GET", path)
            objects = {item["metadata"]["uid"]: item for item in listing["items"]}
            await on_change(objects)
            query = {"watch": "1", "resourceVersion": listing["metadata"]["resourceVersion"]}
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with self.api.get(path, params=query) as events:
                    async for line in events.content:
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            break
                        uid = event["object"]["metadata"]["uid"]
                        objects[uid] = event["object"]
                        if event["type"] == "DELETED":
                            del objects[uid]
                        await on_change(objects)

    def _start_task(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task):
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logging.error("The test kubelet failed", exc_info=task.exception())
