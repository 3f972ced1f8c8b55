"""A cluster with a real scheduler, in which the test plays the kubelets and the workloads' controllers."""

import contextlib
import copy
import re
import time
import warnings

from koordui.cluster.connection import ApiError
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE
from quotas.engine import records
from tests.stack import eventually

KINDS = (
    "ConfigMap",
    "Namespace",
    "PriorityClass",
    "Node",
    "Device",
    "ElasticQuota",
    "PodGroup",
    "Reservation",
    "Pod",
    "NodeMetric",
    "ClusterColocationProfile",
)
"""What decides whether a workload starts, in an order in which the objects can be created."""
BUILT_IN_QUOTAS = (records.ROOT, records.SYSTEM, records.DEFAULT)

_CAUSES = {
    "quota": r"Insufficient (non-preemptible )?quotas",
    "devices": r"Insufficient gpu devices",
    "resources": r"(?<!Reservation\(s\) )Insufficient (?!quotas|non-preemptible|gpu devices)|Too many pods",
    "reserved": r"Reservation\(s\) Insufficient",
    "cordoned": r"were unschedulable",
    "taint": r"untolerated taint",
    "selector": r"didn't match Pod's node affinity/selector",
    "load": r"usage exceed threshold|nodeMetric expired",
    "ports": r"didn't have free ports",
    "pod_affinity": r"pod (anti-)?affinity rules|pods anti-affinity rules",
    "spread": r"topology spread constraints",
    "gated": r"non-empty scheduling gates",
}
_WAIT_FOR_MASTER = {
    "name": "init-pytorch",
    "image": "alpine",
    "resources": {"requests": {"cpu": "50m", "memory": "10Mi"}, "limits": {"cpu": "100m", "memory": "20Mi"}},
}
"""The init container that Kubeflow's operator adds to each worker."""
_QUIET_SECONDS = 0.5
_RETRYING_SECONDS = 5
_SETTLE_TIMEOUT = 120


def key_of(manifest):
    return f"{manifest['metadata'].get('namespace', '')}/{manifest['metadata']['name']}"


def node_of(pod):
    return pod["spec"].get("nodeName")


def scheduler_message(pod):
    conditions = pod["status"].get("conditions", ())
    return next((each.get("message", "") for each in conditions if each["type"] == "PodScheduled"), "")


def causes_in(message):
    """The blockers that a message names. What follows the first sentence is about Reservations and preemption."""
    reasons = re.split(r"preemption: |\. \d+ Reservation\(s\)", message)[0]
    return {code for code, pattern in _CAUSES.items() if re.search(pattern, reasons)}


def pods_of(workload):
    """The pods that the controller of a Job or a PyTorchJob creates. Their names sort in the order of creation."""
    metadata, spec = workload["metadata"], workload["spec"]
    if workload["kind"] == "Job":
        templates = [spec["template"]] * spec["parallelism"]
    else:
        roles = copy.deepcopy(spec["pytorchReplicaSpecs"])
        roles["Worker"]["template"]["spec"].setdefault("initContainers", []).append(_WAIT_FOR_MASTER)
        templates = [role["template"] for role in roles.values() for _ in range(role["replicas"])]
    owner = {"apiVersion": workload["apiVersion"], "kind": workload["kind"], "name": metadata["name"]}
    shared = {"namespace": metadata["namespace"], "ownerReferences": [owner | {"uid": "workload", "controller": True}]}
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template.get("metadata", {}) | shared | {"name": f"{metadata['name']}-{index:02}"},
            "spec": template["spec"],
        }
        for index, template in enumerate(templates)
    ]


def parents_first(quotas):
    parents = {quota["metadata"]["name"]: quota["metadata"].get("labels", {}).get(records.PARENT) for quota in quotas}

    def depth(name):
        return 1 + depth(parents[name]) if name in parents else 0

    return sorted(quotas, key=lambda quota: depth(quota["metadata"]["name"]))


class LiveCluster:
    def __init__(self, scheduler):
        self.scheduler, self.kube = scheduler, scheduler.kube

    def create(self, manifests):
        """Create the objects, which may come from `dump`. One that already exists is left as it is."""
        for kind in KINDS:
            selected = [copy.deepcopy(each) for each in manifests if each["kind"] == kind]
            for each in parents_first(selected) if kind == "ElasticQuota" else selected:
                for assigned in ("resourceVersion", "uid", "creationTimestamp"):
                    each["metadata"].pop(assigned, None)
                if each["metadata"]["name"] not in BUILT_IN_QUOTAS:
                    self.kube.ensure(each)

    def submit(self, workload, only=None):
        """Create the workload's pods, or those named in `only`. Returns their keys, and the webhooks' refusals."""
        created, refusals = [], []
        for pod in pods_of(workload):
            if only is not None and pod["metadata"]["name"] not in only:
                continue
            try:
                created.append(key_of(self.kube.create(pod)))
            except ApiError as error:
                if not re.search("denied the request|is forbidden", str(error)):
                    raise
                refusals.append(str(error))
        return created, refusals

    def dump(self):
        objects = [each for kind in KINDS for each in self._list(kind)]
        for each in objects:
            each["metadata"].pop("managedFields", None)
        return objects

    def _list(self, kind):
        return self.kube.list(kind, KOORDINATOR_NAMESPACE if kind == "ConfigMap" else "")

    def clear(self):
        """Stop the scheduler and delete everything but namespaces, priority classes and the built-in quotas."""
        self.scheduler.stop()
        for kind in ("Pod", "PodGroup", "Reservation", "ClusterColocationProfile", "NodeMetric", "Device", "Node"):
            for namespace in {each["metadata"].get("namespace", "") for each in self._list(kind)}:
                self.kube.delete(kind, namespace=namespace)
        self.kube.delete("ConfigMap", namespace=KOORDINATOR_NAMESPACE)
        for quota in reversed(parents_first(self._list("ElasticQuota"))):
            if quota["metadata"]["name"] not in BUILT_IN_QUOTAS:
                self._delete_quota(quota["metadata"])

    def _delete_quota(self, metadata):
        """The webhook refuses until it has heard that the quota's pods are gone."""

        def deleted():
            with contextlib.suppress(ApiError):
                self.kube.delete("ElasticQuota", metadata["name"], metadata["namespace"])
                return True
            return False

        eventually(deleted)

    def pods(self):
        return {key_of(pod): pod for pod in self.kube.list("Pod")}

    def _play_kubelets(self, pods, on_shutdown):
        for pod in pods:
            name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
            # With no grace period, the API server removes the pod by itself.
            if pod["metadata"].get("deletionGracePeriodSeconds"):
                on_shutdown(pod)
                self.kube.delete("Pod", name, namespace)
            elif node_of(pod) and pod["status"]["phase"] == "Pending":
                self._run(name, namespace)

    def _run(self, name, namespace):
        try:
            self.kube.patch_status("Pod", name, {"phase": "Running", "startTime": timestamp(time.time())}, namespace)
        except ApiError as error:
            # The scheduler can preempt a pod as soon as it has bound it.
            if error.status != 404:
                raise

    def _queues(self):
        """v1.8.0 can crash when a Reservation is used up while it tries a pod. A kubelet would start it again."""
        try:
            return self.scheduler.queues()
        except OSError as error:
            if "isSchedulableAfterPodEvent" not in str(error):
                raise
        warnings.warn("koord-scheduler crashed on a Reservation's event, and was started again.", stacklevel=1)
        self.scheduler.start()
        return self._queues()

    def settle(self, on_shutdown=lambda _: None):
        """Play the kubelets until no pod moves any more, and return the pods. `on_shutdown` gets each evicted pod.

        The scheduler is done when it has set aside every pod and Reservation that has no node. It never sets aside
        a pod that waits for its gang or that it keeps nominating, so those count once they have stayed for a while.
        """
        deadline, seen, since = time.monotonic() + _SETTLE_TIMEOUT, None, 0
        while time.monotonic() < deadline:
            pods, reservations = self.pods(), self.kube.list("Reservation")
            self._play_kubelets(pods.values(), on_shutdown)
            places = {key: (node_of(pod), pod["status"]["phase"]) for key, pod in pods.items()}
            waiting = sum(
                not node_of(pod) and pod["spec"]["schedulerName"] == self.scheduler.name for pod in pods.values()
            )
            waiting += sum(not each.get("status", {}).get("nodeName") for each in reservations)
            queues = self._queues()
            idle = queues.get("unschedulable", 0) + queues.get("gated", 0) == waiting == sum(queues.values())
            if places != seen:
                seen, since, idle_since = places, time.monotonic(), None
            idle_since = (idle_since or time.monotonic()) if idle else None
            if idle and time.monotonic() - idle_since >= _QUIET_SECONDS:
                return pods
            if time.monotonic() - since >= _RETRYING_SECONDS:
                return pods
            time.sleep(0.15)
        raise AssertionError(f"Pods still move after {_SETTLE_TIMEOUT} s.")

    def settle_with_retries(self, keys):
        """Like `settle`, but the scheduler tries the waiting pods among `keys` again for as long as that starts some.

        A restart makes it do so. It would retry by itself after five minutes, except that it can forget the
        pods of a gang beyond its minimum. test_advice.py checks what koordui advises for those.
        """
        pods, waiting = self.settle(), set(keys)
        while (left := {key for key in waiting if not node_of(pods[key])}) and left != waiting:
            self.scheduler.start()
            pods, waiting = self.settle(), left
        return pods

    def populate(self, scenario):
        """Let the scheduler place the scenario's earlier pods and Reservations, and then report the nodes' load."""
        self.create(scenario.objects)
        self.scheduler.start()
        for pod in self.settle().values():
            if not node_of(pod) and not scenario.keeps_pending_pods:
                self.kube.delete("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
        for reservation in self.kube.list("Reservation"):
            if not reservation.get("status", {}).get("nodeName"):
                self.kube.delete("Reservation", reservation["metadata"]["name"])
        self.create(scenario.node_metrics(self.pods().values(), time.time()))
