"""A Pod's lifecycle: starts, probes, restarts and stops its containers, and reports its status."""

import asyncio
import contextlib
import signal
import time
from datetime import UTC, datetime

import aiohttp
import psutil

from support.cluster_host import NODE_IP, create_pod_network, spawn_process
from support.kubelet_sandbox import ContainerConfigError, build_sandbox_command


class PodWorker:
    def __init__(self, kubelet, manifest):
        self.kubelet = kubelet
        self.manifest = manifest
        self.name = manifest["metadata"]["name"]
        self.namespace = manifest["metadata"]["namespace"]
        self.uid = manifest["metadata"]["uid"]
        self.directory = kubelet.directory / self.namespace / self.uid
        self.directory.mkdir(parents=True)
        self.log = self.directory.parent / f"{self.name}.log"
        self.containers = [ContainerWorker(self, spec) for spec in manifest["spec"]["containers"]]
        self.changed = asyncio.Event()
        self._deleted = asyncio.Event()
        self._started_at = _format_now()
        self._conditions = {}

    def update(self, manifest):
        self.manifest = manifest
        self.changed.set()
        if "deletionTimestamp" in manifest["metadata"]:
            self._deleted.set()

    async def run(self):
        path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        async with (
            create_pod_network() as (self.ip, self.enter_network),
            asyncio.TaskGroup() as group,
        ):
            reporter = group.create_task(self._report_status(f"{path}/status"))
            container_tasks = [group.create_task(container.run()) for container in self.containers]
            await self._deleted.wait()
            for container in self.containers:
                container.restart_policy = "Never"
            await asyncio.gather(*(container.terminate() for container in self.containers))
            for task in (reporter, *container_tasks):
                task.cancel()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
        await self.kubelet.request("DELETE", path, options)

    @property
    def grace_seconds(self):
        default = self.manifest["spec"]["terminationGracePeriodSeconds"]
        return self.manifest["metadata"].get("deletionGracePeriodSeconds", default)

    async def _report_status(self, path):
        reported = None
        while await self.changed.wait():
            self.changed.clear()
            if (status := self._build_status()) != reported:
                patch = {"metadata": {"uid": self.uid}, "status": status}
                await self.kubelet.request("PATCH", path, patch)
                reported = status

    def _build_status(self):
        conditions = {c["type"]: c["status"] for c in self.manifest["status"].get("conditions", ())}
        gates = self.manifest["spec"].get("readinessGates", ())
        gates_open = all(conditions.get(gate["conditionType"]) == "True" for gate in gates)
        containers_ready = all(container.ready for container in self.containers)
        self._set_condition("Initialized", True)
        self._set_condition("ContainersReady", containers_ready)
        self._set_condition("Ready", containers_ready and gates_open)
        return {
            "phase": self._get_phase(),
            "hostIP": NODE_IP,
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "startTime": self._started_at,
            "conditions": list(self._conditions.values()),
            "containerStatuses": [container.build_status() for container in self.containers],
        }

    def _set_condition(self, kind, is_true):
        if self._conditions.get(kind, {}).get("status") != str(is_true):
            condition = {"type": kind, "status": str(is_true), "lastTransitionTime": _format_now()}
            self._conditions[kind] = condition

    def _get_phase(self):
        terminations = [container.state.get("terminated") for container in self.containers]
        if all(terminations):
            return (
                "Failed"
                if any(termination["exitCode"] for termination in terminations)
                else "Succeeded"
            )
        return "Running" if all(container.process for container in self.containers) else "Pending"


class ContainerWorker:
    def __init__(self, pod, spec):
        self.pod = pod
        self.spec = spec
        self.restart_policy = pod.manifest["spec"]["restartPolicy"]
        self.process = None
        self.ready = False
        self.state = {"waiting": {"reason": "ContainerCreating"}}
        self._last_state = {}
        self._restarts = 0

    def build_status(self):
        return {
            "name": self.spec["name"],
            "image": self.spec["image"],
            "imageID": "",
            "ready": self.ready,
            "restartCount": self._restarts,
            "state": self.state,
            "lastState": self._last_state,
        }

    async def run(self):
        while True:
            termination = await self._run_once()
            succeeded = termination["exitCode"] == 0
            if self.restart_policy == "Never" or (self.restart_policy != "Always" and succeeded):
                return self._set_state("terminated", **termination)
            self._last_state = {"terminated": termination}
            if self._restarts:
                self._set_state("waiting", reason="CrashLoopBackOff", message="back-off restarting")
                await asyncio.sleep(min(2**self._restarts, 30))
            self._restarts += 1

    async def terminate(self):
        if self.process is None or self.process.returncode is not None:
            return
        start_time = time.monotonic()
        stop_task = asyncio.create_task(self._stop_gracefully())
        # A second deletion can shorten the grace period.
        while not stop_task.done() and time.monotonic() < start_time + self.pod.grace_seconds:
            await asyncio.wait([stop_task], timeout=0.2)
        stop_task.cancel()
        await _kill_process(self.process)

    async def _stop_gracefully(self):
        if hook := self.spec.get("lifecycle", {}).get("preStop"):
            await self._run_handler(hook)
        self.send_signal(signal.SIGTERM)
        await self.process.wait()

    def send_signal(self, signal_number):
        # The sandbox's one child is the container's process 1.
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                child.send_signal(signal_number)

    async def _run_once(self):
        command = await self._wait_for_command()
        log_start = self.pod.log.stat().st_size if self.pod.log.exists() else 0
        self.process = await spawn_process(*command, log=self.pod.log)
        self._set_state("running", startedAt=(started_at := _format_now()))
        probes = asyncio.create_task(self._run_probes())
        try:
            exit_code = await self.process.wait()
        finally:
            probes.cancel()
            await _kill_process(self.process)
        termination = {
            "exitCode": exit_code if exit_code >= 0 else 128 - exit_code,
            "reason": "Error" if exit_code else "Completed",
            "startedAt": started_at,
            "finishedAt": _format_now(),
        }
        if exit_code and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            output = self.pod.log.read_bytes()[log_start:]
            termination["message"] = output[-2048:].decode(errors="replace")
        return termination

    async def _wait_for_command(self):
        while True:
            try:
                return await build_sandbox_command(self.pod, self.spec)
            except ContainerConfigError as error:
                self._set_state("waiting", reason=error.reason, message=error.message)
                await asyncio.sleep(1)

    def _set_state(self, state, **details):
        self.state = {state: details}
        self._set_ready(False)

    def _set_ready(self, ready):
        self.ready = ready
        self.pod.changed.set()

    async def _run_probes(self):
        if startup := self.spec.get("startupProbe"):
            timeout = startup["periodSeconds"] * startup["failureThreshold"]
            deadline = time.monotonic() + startup.get("initialDelaySeconds", 0) + timeout
            if not await self._wait_until_passing(startup, deadline):
                return await self.terminate()
        return await asyncio.gather(self._run_readiness_probe(), self._run_liveness_probe())

    async def _run_readiness_probe(self):
        while probe := self.spec.get("readinessProbe"):
            self._set_ready(await self._wait_until_passing(probe))
            await self._wait_until_failing(probe)
            self._set_ready(False)
        self._set_ready(True)

    async def _run_liveness_probe(self):
        if probe := self.spec.get("livenessProbe"):
            await asyncio.sleep(probe.get("initialDelaySeconds", 0))
            await self._wait_until_failing(probe)
            await self.terminate()

    async def _wait_until_passing(self, probe, deadline=float("inf")):
        """Polls faster than periodSeconds, to shorten the tests."""
        while time.monotonic() < deadline:
            if await self._run_probe(probe):
                return True
            await asyncio.sleep(0.25)
        return False

    async def _wait_until_failing(self, probe):
        failures = 0
        while failures < probe["failureThreshold"]:
            await asyncio.sleep(probe["periodSeconds"])
            failures = 0 if await self._run_probe(probe) else failures + 1

    async def _run_probe(self, probe):
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self._run_handler(probe), probe["timeoutSeconds"])
        return False

    async def _run_handler(self, handler):
        named_ports = {p.get("name"): p["containerPort"] for p in self.spec.get("ports", ())}
        match handler:
            case {"sleep": {"seconds": seconds}}:
                return await asyncio.sleep(seconds, True)
            case {"exec": {"command": command}}:
                spec = self.spec | {"command": command, "args": []}
                process = await spawn_process(
                    *await build_sandbox_command(self.pod, spec), log=self.pod.log
                )
                try:
                    return await process.wait() == 0
                finally:
                    await _kill_process(process)
            case {"httpGet": {"path": path, "port": port}}:
                url = f"http://{self.pod.ip}:{named_ports.get(port, port)}{path}"
                with contextlib.suppress(aiohttp.ClientError):
                    async with aiohttp.request("GET", url) as response:
                        await response.read()
                        return response.ok
                return False
            case {"tcpSocket": {"port": port}}:
                with contextlib.suppress(OSError):
                    _, writer = await asyncio.open_connection(
                        self.pod.ip, named_ports.get(port, port)
                    )
                    writer.close()
                    return True
                return False
        raise NotImplementedError(handler)


async def _kill_process(process):
    if process.returncode is None:
        process.kill()
    await process.wait()


def _format_now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
