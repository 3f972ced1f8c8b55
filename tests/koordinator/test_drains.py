"""``koordui evaluate --drain`` says whose pods a real drain stops and starts."""

import json
from collections import Counter
from itertools import count
from random import Random

import pytest

from koordui.cli import main
from koordui.core.pods import QUOTA_LABEL
from koordui.sandbox.resources import manifest
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE
from tests.builders import node, pod, quota
from tests.koordinator.configuration import scheduler_config_map
from tests.koordinator.live_cluster import node_of
from tests.koordinator.scenarios import GPU, HOST, NAMESPACE, POOLS, PRIORITIES
from tests.koordinator.test_gpu_limits import machine
from tests.koordinator.test_starts import live, plane  # noqa: F401
from tests.quotas.scene import KOORD

# ruff: noqa: F811
SEEDS = 20
REPEATS = 3
TEAMS = ("ads", "search", "vision")


class DrainScenario:
    """A cluster that is nearly full, and the nodes to take out of it."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.features = set(random.sample(["gangs", "priorities", "pools", "cards", "bare"], random.randint(0, 3)))
        self.resource, self.size = (GPU, 8) if "cards" in self.features else ("cpu", 16)
        names = [f"n{index}" for index in range(random.randint(3, 5))]
        self.drained, self.deletes = random.sample(names, random.randint(1, 2)), random.random() < 0.5
        self.objects = [manifest("Namespace", NAMESPACE), scheduler_config_map()]
        self.objects += [manifest("PriorityClass", name, value=value) for name, value in PRIORITIES.items()]
        self.objects += [each for name in names for each in self._node(name)]
        total = self.size * len(names)
        for team in TEAMS:
            low, high = (int(total * random.uniform(*share)) for share in ((0.1, 0.33), (0.35, 1)))
            self.objects.append(quota(team, min={self.resource: low}, max={self.resource: high}, namespace=NAMESPACE))
        self.workloads, asked, goal = [], 0, total * random.uniform(0.7, 1.3)
        while asked < goal:
            size, amount = random.randint(1, 4), random.choice([1, 2, 2, 4]) * self.size // 8
            self.workloads.append(self._workload(len(self.workloads), size, amount))
            asked += size * amount

    def uses(self, feature, probability):
        return feature in self.features and self.random.random() < probability

    def _node(self, name):
        objects = [node(name, allocatable={"cpu": self.size, "memory": "64Gi", "pods": 110})]
        if self.resource == GPU:
            objects = machine(name, self.size)
        objects[0]["metadata"]["labels"] |= {HOST: name, "pool": self.random.choice(POOLS)}
        return [
            *objects,
            pod(
                f"agent-{name}",
                node=name,
                owner="DaemonSet/agent",
                namespace=NAMESPACE,
                priority_class="high",
                priority=PRIORITIES["high"],
            ),
        ]

    def _workload(self, number, size, amount):
        random = self.random
        kind = "gang" if self.uses("gangs", 0.4) else "pod" if self.uses("bare", 0.3) else "job"
        name = f"{kind}{number:02}"
        level = random.choice(list(PRIORITIES)) if "priorities" in self.features else "high"
        options = {
            "quota": random.choice(TEAMS),
            "requests": {self.resource: amount},
            "namespace": NAMESPACE,
            "owner": None if kind == "pod" else f"Job/{name}",
            "priority_class": level,
            "priority": PRIORITIES[level],
            "spec": KOORD | ({"nodeSelector": {"pool": random.choice(POOLS)}} if self.uses("pools", 0.5) else {}),
        }
        if kind == "gang":
            options["annotations"] = {GANG_ANNOTATION: name, MIN_AVAILABLE: str(size)}
        return [pod(f"{name}-{index}", **options) for index in range(size)]


class Controllers:
    """They create a pod again as ``z001.NAME``, so that the order of names is the order of age."""

    def __init__(self, live, workloads):
        self.live, self.numbers = live, count()
        pods = {each["metadata"]["name"]: each for workload in workloads for each in workload}
        self.templates = dict(sorted(pods.items()))

    def replace(self, name, change=lambda pod: pod):
        template = self.templates[name]
        if "ownerReferences" in template["metadata"]:
            metadata = template["metadata"] | {"name": f"z{next(self.numbers):03}.{name}"}
            self.live.create([change(template | {"metadata": metadata})])

    def come_to_rest(self):
        """The quota of each pod that runs once the scheduler evicts no more, by the name of its template."""
        while True:
            pods = self.live.settle(lambda evicted: self.replace(template_name(evicted)))
            pods = {template_name(each): each for each in pods.values()}
            owned = (name for name, each in self.templates.items() if "ownerReferences" in each["metadata"])
            if not (missing := [name for name in owned if name not in pods]):
                running = (name for name in self.templates if name in pods and node_of(pods[name]))
                return {name: pods[name]["metadata"]["labels"][QUOTA_LABEL] for name in running}
            for name in missing:
                self.replace(name)


def template_name(pod):
    return pod["metadata"]["name"].rpartition(".")[2]


def gated(each):
    if each["kind"] != "Pod" or node_of(each):
        return each
    return each | {"spec": each["spec"] | {"schedulingGates": [{"name": "example.com/order"}]}}


def queue_in_order(live):
    """A scheduler that starts queues the pods of one priority at random. Lifting gates one by one fixes their order."""
    live.scheduler.start()
    waiting = (each for each in live.pods().values() if not node_of(each))
    for each in sorted(waiting, key=lambda each: (-each["spec"]["priority"], each["metadata"]["name"])):
        live.kube.patch("Pod", each["metadata"]["name"], {"spec": {"schedulingGates": None}}, NAMESPACE)


def drain(controllers, scenario, was, at_once):
    """The scheduler sees each eviction as it happens or, with `at_once`, gets the pods only when they are all done."""
    live = controllers.live
    if not at_once:
        live.scheduler.start()
        controllers.come_to_rest()
    for name in scenario.drained:
        live.kube.patch("Node", name, {"spec": {"unschedulable": True}})
    leaving = sorted((each for each in live.pods().values() if node_of(each) in scenario.drained), key=template_name)
    # A controller replaces a pod while that is still shutting down.
    for name in filter(controllers.templates.__contains__, map(template_name, leaving)):
        controllers.replace(name, gated if at_once else lambda pod: pod)
    for each in leaving:
        if scenario.deletes or template_name(each) in controllers.templates:
            live.kube.delete("Pod", each["metadata"]["name"], NAMESPACE)
    for name in scenario.drained if scenario.deletes else ():
        live.kube.delete("Node", name)
    if at_once:
        queue_in_order(live)
    controllers.come_to_rest()
    # A restart tries every waiting pod again, which otherwise takes up to five minutes.
    live.scheduler.start()
    now = controllers.come_to_rest()
    return {
        "stopped": dict(Counter(team for name, team in was.items() if name not in now)),
        "started": dict(Counter(team for name, team in now.items() if name not in was)),
    }


def test_koordui_says_whose_pods_a_drain_stops_and_starts(seed, live, tmp_path, capsys):
    scenario = DrainScenario(seed)
    controllers = Controllers(live, scenario.workloads)
    live.create([*scenario.objects, *controllers.templates.values()])
    for _ in range(2):
        live.scheduler.start()
        was = controllers.come_to_rest()
    live.scheduler.stop()
    state, saved = live.dump(), tmp_path / "state.json"
    saved.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": state}))

    options = [f"--{'delete-node' if scenario.deletes else 'drain'}={name}" for name in scenario.drained]
    main(["evaluate", str(saved), "-o", "json", *options])
    result = json.loads(capsys.readouterr().out)
    predicted = {field: result["change"][field] for field in ("stopped", "started")}
    warned = any(warning["code"] == "order_decides" for warning in result["warnings"])
    outcomes = [drain(controllers, scenario, was, at_once=False)]
    # Ties and timing also decide. That is the cause only if the scheduler does something else in the very same state.
    while len(outcomes) <= REPEATS and outcomes[-1] != predicted:
        live.clear()
        live.create(list(map(gated, state)))
        outcomes.append(drain(controllers, scenario, was, at_once=True))
    if warned and outcomes[0] != predicted and any(outcome != outcomes[0] for outcome in outcomes):
        pytest.xfail(f"koordui gives {predicted}, and says that timing decides, as it did: {outcomes}")
    if outcomes[0] != predicted:
        features = ", ".join(sorted(scenario.features))
        said = f"{predicted}, {'with' if warned else 'without'} a warning"
        pytest.fail(f"{features}: {options}\nKoordinator: {outcomes}\nkoordui: {said}\nSee {saved}", pytrace=False)
