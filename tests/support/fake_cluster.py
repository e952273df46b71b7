"""An in-memory cluster with a one-second tick, for testing the operator's plans quickly.

Pods go through the real `build_pod` and `observe_pod`, and the router uses the real Pod discovery
with a one-second delay. Scheduling, model loading and traffic are minimal models.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from warmfleet.api.status import FleetStatus, PoolStatus, ReplicaStatus
from warmfleet.clients.kubernetes.objects import Pod
from warmfleet.fleet.discovery.pods import get_pod_endpoints
from warmfleet_operator.observed_pod import OVER_QUOTA, PodFailure, observe_pod
from warmfleet_operator.plan import CreatePod, DeletePod, SetPodState, plan_fleet
from warmfleet_operator.pod_builder import build_pod, build_state_metadata
from warmfleet_operator.router_statuses import RouterStatuses
from warmfleet_operator.spec import VLLMFleet
from warmfleet_operator.status import build_status

MISSING_IMAGE = "missing"
CRASHING_IMAGE = "crashing"


def make_fleet(**spec):
    spec = {"model": "m", "image": "v1"} | spec
    return msgspec.convert({"metadata": {"name": "f", "uid": "u"}, "spec": spec}, VLLMFleet)


def make_zeroed(struct, **fields):
    """A status struct, with 0 for each required field that is not in `fields`."""
    required = [each.name for each in msgspec.structs.fields(struct) if each.required]
    return struct(**dict.fromkeys(required, 0) | fields)


def make_router_status(*replicas, **pool):
    pools = [make_zeroed(PoolStatus, model="m", replicas=list(replicas), **pool)]
    return make_zeroed(FleetStatus, pools=pools)


def _format_timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


@dataclass
class FakePod:
    manifest: dict
    scheduled_at: float | None = None
    removed_at: float | None = None
    node_is_unreachable: bool = False
    busy_until: float = 0
    last_served_at: float = 0
    cache_value: float = 0
    metadata: dict = field(init=False)

    def __post_init__(self):
        self.metadata = self.manifest["metadata"]
        [container] = self.manifest["spec"]["containers"]
        self.image = container["image"]
        self.gpus = container["resources"]["limits"]["nvidia.com/gpu"]

    @property
    def state(self):
        return self.metadata["labels"]["warmfleet.io/state"]


class FakeCluster:
    def __init__(self, gpus=100, quota=100, **spec):
        self.fleet = make_fleet(**spec)
        self.gpus, self.quota = gpus, quota
        self.load_seconds, self.stream_seconds, self.hand_over_seconds = 5, 4, 3
        self.routers_respond = True
        self.now = 1000
        self.pods = {}
        self.steps = []
        self.aborted_stream_count = 0
        self.create_failure = None
        self._endpoints = []
        self._uids = itertools.count()

    def update_spec(self, **spec):
        merged = msgspec.to_builtins(self.fleet.spec) | spec
        self.fleet.spec = make_fleet(**merged).spec

    def evict(self, slot, grace_seconds=None):
        pod = self.pods[slot]
        grace_seconds = (
            pod.manifest["spec"]["terminationGracePeriodSeconds"]
            if grace_seconds is None
            else grace_seconds
        )
        pod.metadata["deletionTimestamp"] = _format_timestamp(self.now + grace_seconds)
        pod.metadata["deletionGracePeriodSeconds"] = grace_seconds
        pod.removed_at = self.now + grace_seconds

    def get_condition(self, kind):
        return next(each for each in self.fleet.status.conditions if each.type == kind)

    def observe_pods(self):
        return {pod.metadata.name: observe_pod(pod) for pod in self._decode_pods()}

    def get_serving_slots(self):
        return {slot for slot, observed in self.observe_pods().items() if observed.is_serving}

    def run(self, seconds):
        """Returns the minimum number of serving Pods."""
        return min(self.tick() for _ in range(seconds))

    def run_until_steady(self):
        """Runs until the fleet is steady, and returns the minimum number of serving Pods."""
        min_serving = self.tick()
        for _ in range(3000):
            min_serving = min(min_serving, self.tick())
            if self.get_condition("Progressing").reason == "Steady":
                return min_serving
        raise AssertionError(f"Not steady after 3000 s: {self.fleet.status} {self.observe_pods()}")

    def tick(self, max_writes=None):
        """Advances one second and reconciles. `max_writes` simulates an operator crash."""
        self.advance()
        self.reconcile(max_writes)
        return len(self.get_serving_slots())

    def advance(self):
        self.now += 1
        for slot, pod in list(self.pods.items()):
            is_stuck = pod.node_is_unreachable and pod.metadata.get("deletionGracePeriodSeconds")
            if pod.removed_at is not None and pod.removed_at <= self.now and not is_stuck:
                del self.pods[slot]
        free_gpus = self.gpus - sum(pod.gpus for pod in self.pods.values() if pod.scheduled_at)
        for pod in self.pods.values():
            if pod.scheduled_at is None and pod.gpus <= free_gpus:
                pod.scheduled_at, free_gpus = self.now, free_gpus - pod.gpus
            pod.manifest["status"] = self._build_pod_status(pod)
        by_uid = {pod.metadata["uid"]: pod for pod in self.pods.values()}
        for endpoint in self._endpoints:
            if endpoint.state.value == "serving" and (pod := by_uid.get(endpoint.uid)):
                pod.last_served_at, pod.busy_until = self.now, self.now + self.stream_seconds

    def reconcile(self, max_writes=None):
        pods = self.observe_pods()
        statuses = RouterStatuses(
            {"router": self._build_router_status() if self.routers_respond else None}
        )
        self._endpoints = get_pod_endpoints(self._decode_pods(), None, self.now)
        over_quota = self.create_failure is not None
        plan = plan_fleet(self.fleet, pods, statuses, self.now, over_quota=over_quota)
        status = build_status(self.fleet, plan, pods, self.create_failure, True, self.now)
        self.create_failure = None
        for write in [status, *plan.steps][:max_writes]:
            self._apply_write(write)

    def _apply_write(self, write):
        match write:
            case CreatePod(_) if len(self.pods) >= self.quota:
                self.create_failure = PodFailure(OVER_QUOTA, "exceeded quota")
                return
            case CreatePod(slot):
                assert slot not in self.pods
                manifest = msgspec.to_builtins(build_pod(self.fleet, slot, self.now))
                manifest["metadata"]["uid"] = str(next(self._uids))
                self.pods[slot] = FakePod(manifest)
            case SetPodState(observed, state, _):
                for key, values in build_state_metadata(state, self.now).items():
                    self.pods[observed.slot].metadata[key] |= values
            case DeletePod(observed, _, grace_seconds):
                pod = self.pods[observed.slot]
                self.aborted_stream_count += (
                    pod.busy_until > self.now and not pod.node_is_unreachable
                )
                self.evict(observed.slot, grace_seconds if pod.scheduled_at else 0)
            case _:
                self.fleet.status = write
                return
        self.steps.append(write)

    def count_steps(self):
        return Counter(type(step).__name__ for step in self.steps)

    def _decode_pods(self):
        return msgspec.convert([pod.manifest for pod in self.pods.values()], list[Pod])

    def _build_pod_status(self, pod):
        if pod.scheduled_at is None:
            reason = {"reason": "Unschedulable", "message": "Insufficient nvidia.com/gpu"}
            return {"conditions": [{"type": "PodScheduled", "status": "False", **reason}]}
        container = {
            MISSING_IMAGE: {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "no"}}},
            CRASHING_IMAGE: {"restartCount": 1, "lastState": {"terminated": {"exitCode": 1}}},
        }.get(pod.image, {})
        ready_at = pod.scheduled_at + self.load_seconds
        is_ready = not container and not pod.node_is_unreachable and self.now >= ready_at
        ready = {
            "type": "Ready",
            "status": str(is_ready),
            "lastTransitionTime": _format_timestamp(ready_at),
        }
        return {"podIP": "10.0.0.1", "conditions": [ready], "containerStatuses": [container]}

    def _build_router_status(self):
        reports = []
        for endpoint in self._endpoints:
            if (pod := self.pods.get(endpoint.name)) and pod.metadata["uid"] == endpoint.uid:
                has_conversations = self.now < pod.last_served_at + self.hand_over_seconds
                report = make_zeroed(
                    ReplicaStatus,
                    name=endpoint.name,
                    uid=endpoint.uid,
                    state=endpoint.state.value,
                    in_flight=int(pod.busy_until > self.now),
                    live_conversations=int(has_conversations),
                    cache_worth_seconds=pod.cache_value,
                    warmed=self.now > pod.scheduled_at + self.load_seconds + 2,
                )
                reports.append(report)
        return make_router_status(*reports)
