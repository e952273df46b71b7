"""A JSON client for the Kubernetes API server.

The official client loads the configuration and authenticates. msgspec decodes the responses,
because that client's models would block a router's event loop for milliseconds per Pod.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

import aiohttp
import msgspec
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from warmfleet.clients.kubernetes.objects import KubernetesObject, ObjectMeta

RESYNC_SECONDS = 20
_REQUEST_TIMEOUT_SECONDS = 8
_RETRY_SECONDS = 1
_RELIST_SECONDS = 0.2
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

logger = logging.getLogger(__name__)


class KubernetesApiError(Exception):
    """A request failed. `status` is None if the server did not respond."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _ObjectList(msgspec.Struct):
    metadata: ObjectMeta
    items: list[msgspec.Raw]


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _ErrorStatus(msgspec.Struct):
    message: str = ""


class KubernetesClient:
    """Makes requests within one namespace."""

    def __init__(self, client: ApiClient, namespace: str, resync_seconds: int) -> None:
        self._client = client
        self._resync_seconds = resync_seconds
        self.namespace = namespace

    def build_path(self, *parts: str, group: str = "") -> str:
        root = f"/apis/{group}" if group else "/api/v1"
        return "/".join([root, "namespaces", self.namespace, *parts])

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        **query: str,
    ) -> bytes:
        async with self._open(
            method, path, body, content_type, query, _REQUEST_TIMEOUT_SECONDS
        ) as response:
            return await response.read()

    async def get[R: KubernetesObject](self, path: str, kind: type[R]) -> R:
        return msgspec.json.decode(await self.request("GET", path), type=kind)

    async def patch(self, path: str, changes: dict[str, Any]) -> bytes:
        return await self.request("PATCH", path, changes, "application/merge-patch+json")

    async def list_objects[R: KubernetesObject](
        self, path: str, kind: type[R], **selectors: str
    ) -> list[R]:
        objects, _ = await self._list(path, kind, selectors)
        return objects

    async def watch_objects[R: KubernetesObject](
        self, path: str, kind: type[R], on_objects: Callable[[list[R]], None], **selectors: str
    ) -> NoReturn:
        """Report all the matching objects after each change, and at each resync.

        A watch lasts one resync period and is followed by a new list, which corrects a missed
        deletion or a silent connection. Nothing is reported during an outage.
        """
        is_failing = False
        while True:
            try:
                async for objects in self._list_and_watch(path, kind, selectors):
                    if is_failing:
                        logger.info("Watching %s again", path)
                    is_failing = False
                    on_objects(objects)
            except (KubernetesApiError, msgspec.DecodeError) as error:
                if not is_failing:
                    logger.warning("Cannot watch %s, keeping its last known state: %s", path, error)
                is_failing = True
            await asyncio.sleep(_RETRY_SECONDS if is_failing else _RELIST_SECONDS)

    async def _list_and_watch[R: KubernetesObject](
        self, path: str, kind: type[R], selectors: dict[str, str]
    ) -> AsyncIterator[list[R]]:
        listed, version = await self._list(path, kind, selectors)
        yield listed
        objects = {item.metadata.uid: item for item in listed}
        query = {
            "watch": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(self._resync_seconds),
            **selectors,
        }
        timeout = self._resync_seconds * 1.2
        async with self._open("GET", path, None, "application/json", query, timeout) as response:
            async for line in response.content:
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":
                    raise KubernetesApiError(
                        msgspec.json.decode(event.object, type=_ErrorStatus).message
                    )
                changed = msgspec.json.decode(event.object, type=kind)
                if event.type == "DELETED":
                    objects.pop(changed.metadata.uid, None)
                else:
                    objects[changed.metadata.uid] = changed
                yield list(objects.values())

    async def _list[R: KubernetesObject](
        self, path: str, kind: type[R], selectors: dict[str, str]
    ) -> tuple[list[R], str]:
        body = await self.request("GET", path, None, "application/json", **selectors)
        listing = msgspec.json.decode(body, type=_ObjectList)
        objects = [msgspec.json.decode(item, type=kind) for item in listing.items]
        return objects, listing.metadata.resource_version

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: object,
        content_type: str,
        query: dict[str, str],
        timeout_seconds: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=query,
            header_params={"Content-Type": content_type},
            body=msgspec.to_builtins(body),
            auth_settings=["BearerToken"],
        )
        try:
            result = await self._client.call_api(*request, _request_timeout=timeout_seconds)
            async with result.response as response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise KubernetesApiError(await _read_error_message(response), response.status)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise KubernetesApiError(f"no response from the API server: {error!r}") from error


async def _read_error_message(response: aiohttp.ClientResponse) -> str:
    if response.content_type != "application/json":  # From a load balancer, or for a missing CRD.
        return f"{response.status} {response.reason}"
    return msgspec.json.decode(await response.read(), type=_ErrorStatus).message


@asynccontextmanager
async def connect(
    namespace: str | None = None, resync_seconds: int = RESYNC_SECONDS
) -> AsyncIterator[KubernetesClient]:
    """Authenticate with the kubeconfig if there is one, otherwise with the service account."""
    loaders: Any = config  # Its functions have no annotations.
    settings = Configuration()
    kubeconfig = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if await asyncio.to_thread(_any_file_exists, kubeconfig):
            loader = await loaders.load_kube_config(kubeconfig, client_configuration=settings)
            own_namespace = loader.current_context["context"].get("namespace", "default")
        else:
            loaders.load_incluster_config(settings)
            own_namespace = await asyncio.to_thread(_POD_NAMESPACE_FILE.read_text)
    except config.ConfigException as error:
        raise OSError(f"No usable kubeconfig, and not running in a cluster: {error}") from error
    async with ApiClient(settings) as client:
        yield KubernetesClient(client, namespace or own_namespace, resync_seconds)


def _any_file_exists(paths: str) -> bool:
    return any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep))
