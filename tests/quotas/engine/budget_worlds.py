"""A cluster of manifests with enforced budgets, on which a test plays the worker and the scheduler."""

import copy
import itertools
import json

from msgspec.structs import replace

from koordui.core.pods import POD
from noderesources.engine.records import GPU_MODEL
from quotas.engine.decorators import Decorator, Decorators
from quotas.engine.demand import is_pending
from quotas.engine.enforcement import BUDGET_GATE
from quotas.engine.records import BUDGETS
from quotas.engine.start.releases import releases
from quotas.engine.start.scheduler import start_pending
from quotas.engine.workloads import group_pods
from tests.builders import node, pod, quota
from tests.quotas.engine.worlds import GPU, NOW, inputs_of, read

GANG = "gang.scheduling.koordinator.sh/"
SPOT_CPU = "example.com/spot-cpu"
_SECONDS = itertools.count()


class Spot(Decorator):
    """The example of docs/decorators.md."""

    def decorate_pod(self, pod, node_labels):
        if (node_labels or pod.node_selector).get("pool") != "spot":
            return pod
        asked = pod.request.containers
        return replace(pod, request=replace(pod.request, containers=asked | {SPOT_CPU: asked.get("cpu", 0)}))

    def decorate_quota(self, quota):
        return replace(quota, caps=quota.caps | {SPOT_CPU: quota.min.get("cpu", 0)})


def machine(name, model=None, cards=8, cpu=64, **labels):
    labels = {"kubernetes.io/hostname": name, **({GPU_MODEL: model} if model else {}), **labels}
    return node(name, allocatable={"cpu": cpu, "pods": 110, **({GPU: cards} if cards else {})}, labels=labels)


def team(name="team", budgets=None, cards=1000, min=None, **fields):
    annotations = {BUDGETS: json.dumps({model: str(limit) for model, limit in budgets.items()})} if budgets else {}
    return quota(name, min=min, max={"cpu": 10_000, GPU: cards}, annotations=annotations, **fields)


def worker(name, cards=1, *, quota="team", model=None, gates=(BUDGET_GATE,), age=0, gang=None, cpu=1, **fields):
    """It has koordui's gate unless it has a `node`. `gang` is a name and a minimum."""
    spec = {"schedulerName": "koord-scheduler", "nodeSelector": {GPU_MODEL: model} if model else {}}
    if not fields.get("node"):
        spec["schedulingGates"] = [{"name": gate} for gate in gates]
    annotations = {f"{GANG}name": gang[0], f"{GANG}min-available": str(gang[1])} if gang else {}
    manifest = pod(
        name,
        requests={"cpu": cpu, **({GPU: cards} if cards else {})},
        quota=quota,
        spec=spec | fields.pop("spec", {}),
        annotations=annotations | fields.pop("annotations", {}),
        **fields,
    )
    manifest["metadata"]["creationTimestamp"] = f"2027-01-01T10:{59 - age:02}:00Z"
    return manifest


def workers(count, prefix="p", **fields):
    return [worker(f"{prefix}{index}", **fields) for index in range(count)]


class World:
    def __init__(self, *manifests, plugins=None, **options):
        self.manifests = [copy.deepcopy(manifest) for manifest in manifests]
        self.decorators, self.options = Decorators(plugins or {}), options

    def copy(self):
        other = copy.copy(self)
        other.manifests = copy.deepcopy(self.manifests)
        return other

    @property
    def inputs(self):
        return inputs_of(self.manifests, self.decorators, **self.options)

    @property
    def pods(self):
        return {one.name: one for one in read(POD, self.manifests)}

    @property
    def pending(self):
        return list(filter(is_pending, self.pods.values()))

    def manifest(self, name):
        return next(one for one in self.manifests if one["metadata"]["name"] == name and one["kind"] != "Node")

    def remove(self, name):
        self.manifests.remove(self.manifest(name))

    def starts(self):
        found = start_pending(self.inputs, group_pods(self.pending))
        return {workload.name.partition("/")[2]: start for workload, start in found}

    def releases(self):
        return releases(replace(self.inputs, now=NOW + next(_SECONDS)), self.pending)

    def narrow(self, narrowing):
        manifest = self.manifest(narrowing.pod.name)
        spec = manifest["spec"]
        assert spec["nodeSelector"].keys().isdisjoint(narrowing.node_selector)
        spec["nodeSelector"] |= narrowing.node_selector
        manifest["metadata"]["labels"] |= narrowing.labels
        for key in narrowing.absent:
            affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
            required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
            for term in required.setdefault("nodeSelectorTerms", [{}]):
                term.setdefault("matchExpressions", []).append({"key": key, "operator": "DoesNotExist"})

    def lift(self, one):
        spec = self.manifest(one.name)["spec"]
        spec["schedulingGates"] = [gate for gate in spec["schedulingGates"] if gate["name"] != BUDGET_GATE]

    def bind(self, name, node):
        manifest = self.manifest(name)
        manifest["spec"]["nodeName"], manifest["status"]["phase"] = node, "Running"

    def work(self):
        """Runs the worker until it has nothing to do. Returns the model of each pod that it has let go."""
        freed = []
        while found := self.releases():
            for release in found:
                for narrowing in release.narrowings:
                    self.narrow(narrowing)
                    assert self.pods[narrowing.pod.name] == narrowing.narrowed
                for one in () if release.narrowings else release.pods:
                    self.lift(one)
                    freed.append(one)
        return {one.name: one.node_selector.get(GPU_MODEL) for one in freed}
