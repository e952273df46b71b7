"""Loads and unloads one fleet's adapters, through vLLM's runtime LoRA API.

vLLM is the record of what is loaded, so a restarted engine or operator needs no saved state. A
load includes a download, so each Pod's calls run in a task that the reconciler does not await.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator

import aiohttp
import msgspec

from warmfleet.api.pods import REVISION_ANNOTATION, VLLM_PORT, PodState
from warmfleet.clients.control import REQUEST_TIMEOUT_SECONDS, describe_error
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet_operator.adapters import Adapter, AdapterReport, get_desired_adapters
from warmfleet_operator.pod_builder import BASE_MODEL_ANNOTATION, LORA_LABEL
from warmfleet_operator.spec import VLLMFleetSpec

_RETRY_SECONDS = 20
_CALL_ERRORS = (aiohttp.ClientError, TimeoutError, ValueError)

log = logging.getLogger(__name__)


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class AdapterLoader:
    def __init__(self, session: aiohttp.ClientSession, on_change: Callable[[], None]) -> None:
        """`session` sends vLLM's API key."""
        self.reports: dict[str, AdapterReport] = {}
        """By the UID of each ready Pod that has been queried."""
        self._session = session
        self._on_change = on_change
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._retry_times: dict[tuple[str, Adapter], float] = {}
        self._serving_lock = asyncio.Lock()
        """An engine runs no step during a load, so only one serving Pod loads at a time."""

    def start_sync(self, spec: VLLMFleetSpec, leaders: Iterable[Pod]) -> None:
        pods = {
            pod.metadata.uid: pod
            for pod in leaders
            if LORA_LABEL in pod.metadata.labels and pod.is_ready and pod.has_address
        }
        for uid in self._tasks.keys() - pods.keys():
            self._tasks.pop(uid).cancel()
            self.reports.pop(uid, None)
        now = time.monotonic()
        self._retry_times = {key: due for key, due in self._retry_times.items() if now < due}
        for uid, pod in pods.items():
            if uid not in self._tasks or self._tasks[uid].done():
                self._tasks[uid] = asyncio.create_task(self._sync_pod(spec, pod))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _sync_pod(self, spec: VLLMFleetSpec, pod: Pod) -> None:
        uid, desired = pod.metadata.uid, get_desired_adapters(spec)
        previous = self.reports.get(uid, AdapterReport())
        sources = dict(previous.loaded)
        errors = {key: error for key, error in previous.errors.items() if key in desired}

        @contextlib.contextmanager
        def report_result(adapters: Iterable[Adapter]) -> Iterator[None]:
            try:
                yield
            except _CALL_ERRORS as error:
                errors.update(dict.fromkeys(adapters, describe_error(error)))
            loaded = frozenset(sources.items())
            report = AdapterReport(loaded, {key: errors[key] for key in errors.keys() - loaded})
            if report != self.reports.get(uid):
                self.reports[uid] = report
                self._on_change()

        with report_result(desired):
            data = await self._call(pod, "/v1/models", None, REQUEST_TIMEOUT_SECONDS)
            cards = msgspec.json.decode(data, type=_ModelList).data
            sources = {card.id: card.root or "" for card in cards if card.parent}
            if not _has_base_model(pod, spec):
                return  # vLLM would accept an adapter that was trained on the spec's other weights.
            for name in sorted(sources.keys() - dict(desired).keys()):
                await self._unload(pod, name)
                del sources[name]
            for adapter in sorted(desired - sources.items()):
                if (uid, adapter) not in self._retry_times:
                    with report_result([adapter]):
                        await self._load(pod, adapter, adapter[0] in sources, spec.load_seconds)
                        sources.update([adapter])

    async def _load(
        self, pod: Pod, adapter: Adapter, is_replacement: bool, timeout_seconds: float
    ) -> None:
        name, source = adapter
        path, body = "/v1/load_lora_adapter", {"lora_name": name, "lora_path": source}
        is_warming = PodState.from_labels(pod.metadata.labels) is PodState.WARMING
        try:
            async with contextlib.nullcontext() if is_warming else self._serving_lock:
                if is_replacement:
                    # A load in place keeps the old weights if it fails. It cannot be the last
                    # call, because vLLM 0.32 would then read the files again for each request.
                    await self._call(pod, path, body | {"load_inplace": True}, timeout_seconds)
                    await self._unload(pod, name)
                await self._call(pod, path, body, timeout_seconds)
        except _CALL_ERRORS as error:
            self._retry_times[pod.metadata.uid, adapter] = time.monotonic() + _RETRY_SECONDS
            log.warning("%s: cannot load %s: %s", pod.metadata.name, name, describe_error(error))
            raise
        log.info("%s: loaded adapter %s from %s", pod.metadata.name, name, source)

    async def _unload(self, pod: Pod, name: str) -> None:
        body = {"lora_name": name}
        await self._call(pod, "/v1/unload_lora_adapter", body, REQUEST_TIMEOUT_SECONDS)
        log.info("%s: unloaded adapter %s", pod.metadata.name, name)

    async def _call(self, pod: Pod, path: str, body: object, timeout_seconds: float) -> bytes:
        timeout = aiohttp.ClientTimeout(total=timeout_seconds, sock_connect=REQUEST_TIMEOUT_SECONDS)
        method = "GET" if body is None else "POST"
        url = pod.get_url(pod.get_port("http") or VLLM_PORT) + path
        async with self._session.request(
            method, url, json=body, timeout=timeout, allow_redirects=False
        ) as response:
            data = await response.read()
        if response.status != 200:
            raise ValueError(f"{path} returned {response.status}: {data.decode(errors='replace')}")
        return data


def _has_base_model(pod: Pod, spec: VLLMFleetSpec) -> bool:
    model, revision = map(
        pod.metadata.annotations.get, (BASE_MODEL_ANNOTATION, REVISION_ANNOTATION)
    )
    return (model, revision) == (spec.model, spec.revision or "")
