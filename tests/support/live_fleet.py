"""A fleet of simulated replicas that Helm has installed on the test cluster, and a chat load."""

import asyncio
import json
import random
import sys
import threading
import time
import urllib.request
from dataclasses import dataclass

import aiohttp
import yaml

from support.cluster import CHART_DIRECTORY, is_ready, poll_until
from support.engines import generate_words
from support.kubelet_sandbox import ContainerImage

ENGINES = "app.kubernetes.io/component=engine"
ROUTERS = "app.kubernetes.io/component=router"
OPERATORS = "app.kubernetes.io/component=operator"
BLOCK_SIZE = 64


def add_vllm_image(namespace, directory, warmfleet_image):
    """Registers the chart's default engine image, whose `vllm` runs the simulated engine."""
    program = directory / "bin/vllm"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\nshift\nexec warmfleet engine "$@"\n')
    program.chmod(0o755)
    name = yaml.safe_load((CHART_DIRECTORY / "values.yaml").read_text())["engines"]["image"]
    env = warmfleet_image.env | {"PATH": f"/opt/vllm:{sys.prefix}/bin:/usr/bin:/bin"}
    mounts = warmfleet_image.mounts | {"/opt/vllm": program.parent}
    namespace.cluster.images[name] = ContainerImage([], env, mounts=mounts)


def get_process_ids(pods):
    """(UID, restart count) of each Pod, which changes if its process is replaced."""
    return {
        (p["metadata"]["uid"], p["status"]["containerStatuses"][0]["restartCount"]) for p in pods
    }


class LiveFleet:
    def __init__(self, namespace):
        self.namespace = namespace
        self._root = f"/apis/warmfleet.io/v1alpha1/namespaces/{namespace.name}"
        self._path = f"{self._root}/vllmfleets/warmfleet"

    def read_resource(self):
        return self.namespace.cluster.request("GET", self._path)

    def update_spec(self, **spec):
        patch = json.dumps({"spec": spec})
        self.namespace.kubectl("patch", "vllmfleet", "warmfleet", "--type=merge", "--patch", patch)

    def scale(self, replicas):
        self.namespace.kubectl("scale", "vllmfleet/warmfleet", f"--replicas={replicas}")

    def restart_routers(self):
        count, deployment = len(self.list_routers()), "deployment/warmfleet-router"
        self.namespace.kubectl("rollout", "restart", deployment)
        self.namespace.kubectl("rollout", "status", deployment, "--timeout=240s")
        self.namespace.wait_for_ready_pods(ROUTERS, count)
        self.wait_until_routed()

    def list_pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.namespace.list_pods(ENGINES)}

    def get_states(self):
        return {
            name: pod["metadata"]["labels"]["warmfleet.io/state"]
            for name, pod in self.list_pods().items()
        }

    def get_serving_uids(self):
        """The UID of each serving Pod, by its slot."""
        return {
            name: pod["metadata"]["uid"]
            for name, pod in self.list_pods().items()
            if is_ready(pod) and pod["metadata"]["labels"]["warmfleet.io/state"] == "serving"
        }

    def list_events(self):
        path = f"/api/v1/namespaces/{self.namespace.name}/events"
        events = self.namespace.cluster.request(
            "GET", f"{path}?fieldSelector=involvedObject.kind=VLLMFleet"
        )
        sorted_events = sorted(events["items"], key=lambda e: int(e["metadata"]["resourceVersion"]))
        return [(event["reason"], event["message"]) for event in sorted_events]

    def wait_for_condition(self, kind, reason, timeout=240):
        """Returns the condition's message."""

        def get_message():
            fleet = self.read_resource()
            status = fleet.get("status", {})
            assert status.get("observedGeneration") == fleet["metadata"]["generation"]
            found = {(c["type"], c["reason"]): c["message"] for c in status["conditions"]}
            assert (kind, reason) in found, status
            return found[kind, reason]

        return poll_until(get_message, timeout)

    def wait_until_steady(self):
        self.wait_for_condition("Progressing", "Steady")

    def wait_until_routed(self):
        """Waits until every router's serving replicas equal the serving Pods."""

        def routers_match_pods():
            for router in self.list_routers():
                seen = {
                    r["name"]: r["uid"]
                    for r in self.get_replica_statuses(router)
                    if r["state"] == "serving"
                }
                assert seen == self.get_serving_uids()
            return True

        poll_until(routers_match_pods)

    def list_routers(self):
        return [pod for pod in self.namespace.list_pods(ROUTERS) if is_ready(pod)]

    def fetch_admin_page(self, router, path):
        with urllib.request.urlopen(f"http://{router['status']['podIP']}:9090{path}") as response:
            return response.read().decode()

    def get_replica_statuses(self, router):
        """The replicas in one router's /status."""
        pools = json.loads(self.fetch_admin_page(router, "/status"))["pools"]
        return [replica for pool in pools for replica in pool["replicas"]]


def install_fleet(namespace, routers=1, operators=1, values=None, **engines):
    values = (values or {}) | {
        "engines": {"gpus": 1} | engines,
        "router": {"replicas": routers},
        "operator": {"replicas": operators},
    }
    namespace.install(values, "--values", CHART_DIRECTORY / "values-cpu.yaml")
    namespace.wait_for_ready_pods(ROUTERS, routers)
    fleet = LiveFleet(namespace)
    fleet.wait_until_steady()
    fleet.wait_until_routed()
    return fleet


@dataclass
class ChatTurnResult:
    sent_at: float
    reusable_tokens: int
    """The tokens in the full blocks of the previous turn's prompt."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None

    @property
    def recomputed_tokens(self):
        return max(0, self.reusable_tokens - self.cached_tokens)


class ChatLoad:
    """Streamed conversations through the Service, on a thread, for the duration of a `with` block.

    `first_message_tokens` has one length for each user. After `turns` turns, a user starts a new
    conversation.
    """

    def __init__(
        self,
        fleet,
        first_message_tokens,
        think_seconds=(1, 3),
        output_tokens=16,
        turns=10_000,
        system_prompts=("",),
    ):
        self.turns = []
        self._url = fleet.namespace.get_service_url("warmfleet", 8000)
        self._key = fleet.namespace.read_secret("warmfleet-keys")["api-key"]
        self._first_message_tokens = first_message_tokens
        self._think_seconds, self._system_prompts = think_seconds, system_prompts
        self._output_tokens, self._turn_limit = output_tokens, turns
        self._turn_counts = [0] * len(first_message_tokens)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    @property
    def errors(self):
        return [turn.error for turn in self.turns if turn.error]

    def get_turns_between(self, start, end=float("inf")):
        return [turn for turn in self.turns if start <= turn.sent_at < end]

    def wait_for_turns(self, count):
        """Waits until every user has finished `count` more turns."""
        targets = [current + count for current in self._turn_counts]
        poll_until(
            lambda: all(map(int.__ge__, self._turn_counts, targets, strict=True)), timeout=240
        )

    async def _run(self):
        # A connection for each request, so that the Service spreads turns over the routers.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        headers = {"Authorization": f"Bearer {self._key}"}
        async with aiohttp.ClientSession(
            self._url, connector=connector, headers=headers
        ) as session:
            await asyncio.gather(
                *(self._run_user(session, n) for n in range(len(self._first_message_tokens)))
            )

    async def _run_user(self, session, user_index):
        rng = random.Random(f"{self._first_message_tokens}{user_index}")
        await asyncio.sleep(rng.uniform(0, self._think_seconds[0]))
        while True:
            messages = [{"role": "system", "content": rng.choice(self._system_prompts)}]
            reusable_tokens = 0
            for index in range(self._turn_limit):
                text = generate_words(
                    20 if index else self._first_message_tokens[user_index], rng.getrandbits(32)
                )
                messages.append({"role": "user", "content": text})
                turn = ChatTurnResult(time.monotonic(), reusable_tokens)
                try:
                    reply_text = await self._send_turn(session, messages, turn)
                except (aiohttp.ClientError, TimeoutError, AssertionError) as error:
                    turn.error, reply_text = repr(error), ""
                messages.append({"role": "assistant", "content": reply_text})
                reusable_tokens = turn.prompt_tokens // BLOCK_SIZE * BLOCK_SIZE
                self.turns.append(turn)
                self._turn_counts[user_index] += 1
                next_turn_at = time.monotonic() + rng.uniform(*self._think_seconds)
                while (
                    not self._stopping.is_set()
                    and (remaining := next_turn_at - time.monotonic()) > 0
                ):
                    await asyncio.sleep(min(remaining, 0.5))
                if self._stopping.is_set():
                    return

    async def _send_turn(self, session, messages, turn):
        body = {
            "model": "simulated",
            "messages": messages,
            "max_tokens": self._output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with session.post("/v1/chat/completions", json=body) as response:
            text = await response.text()
        assert response.status == 200, (response.status, text)
        events = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
        assert events[-1:] == ["[DONE]"] and '"usage"' in events[-2], text[-300:]
        *chunks, last = map(json.loads, events[:-1])
        usage = last["usage"]
        assert usage["completion_tokens"] == self._output_tokens
        turn.prompt_tokens = usage["prompt_tokens"]
        turn.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
