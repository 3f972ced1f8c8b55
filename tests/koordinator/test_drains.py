"""``koordui evaluate --drain`` says whose pods a real drain stops and starts."""

import copy
import json
import time
from collections import Counter
from random import Random

import pytest

from koordui.cli import main
from koordui.core.pods import QUOTA_LABEL
from koordui.sandbox.resources import manifest
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE
from tests.builders import node, pod, quota
from tests.koordinator.configuration import scheduler_config_map
from tests.koordinator.live_cluster import key_of, node_of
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
            count, amount = random.randint(1, 4), random.choice([1, 2, 2, 4]) * self.size // 8
            self.workloads.append(self._workload(f"job{len(self.workloads):02}", count, amount))
            asked += count * amount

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

    def _workload(self, name, count, amount):
        random = self.random
        level = random.choice(list(PRIORITIES)) if "priorities" in self.features else "high"
        options = {
            "quota": random.choice(TEAMS),
            "requests": {self.resource: amount},
            "namespace": NAMESPACE,
            "owner": None if self.uses("bare", 0.3) else f"Job/{name}",
            "priority_class": level,
            "priority": PRIORITIES[level],
            "spec": KOORD | ({"nodeSelector": {"pool": random.choice(POOLS)}} if self.uses("pools", 0.5) else {}),
        }
        if self.uses("gangs", 0.4):
            options["annotations"] = {GANG_ANNOTATION: name, MIN_AVAILABLE: str(count)}
        return [pod(f"{name}-{index}", **options) for index in range(count)]


def by_quota(pods):
    return dict(Counter(each["metadata"]["labels"][QUOTA_LABEL] for each in pods))


def running(pods):
    return {
        key: each for key, each in pods.items() if node_of(each) and QUOTA_LABEL in each["metadata"].get("labels", {})
    }


def come_to_rest(live, templates):
    """The controllers create again each pod that is gone, under its old name, until the scheduler evicts no more."""
    while True:
        pods = live.settle()
        owned = (each for key, each in templates.items() if key not in pods and "ownerReferences" in each["metadata"])
        if not (missing := list(owned)):
            return pods
        live.create(missing)


def drain(live, scenario, templates):
    """It happens while the scheduler is away, since the speed of each eviction would otherwise decide the outcome."""
    live.scheduler.stop()
    before = live.pods()
    # The queue goes by age, which the API server records in whole seconds.
    time.sleep(1.1)
    for name in scenario.drained:
        live.kube.patch("Node", name, {"spec": {"unschedulable": True}})
    for key, each in before.items():
        if node_of(each) in scenario.drained and (key in templates or scenario.deletes):
            live.kube.delete("Pod", each["metadata"]["name"], NAMESPACE)
            if "ownerReferences" in templates.get(key, {}).get("metadata", {}):
                live.create([templates[key]])
    for name in scenario.drained if scenario.deletes else ():
        live.kube.delete("Node", name)
    live.scheduler.start()
    was, now = running(before), running(come_to_rest(live, templates))
    return {
        "stopped": by_quota(each for key, each in was.items() if key not in now),
        "started": by_quota(each for key, each in now.items() if key not in was),
    }


def test_koordui_says_whose_pods_a_drain_stops_and_starts(seed, live, tmp_path, capsys):
    scenario = DrainScenario(seed)
    templates = {key_of(each): copy.deepcopy(each) for workload in scenario.workloads for each in workload}
    live.create([*scenario.objects, *templates.values()])
    live.scheduler.start()
    come_to_rest(live, templates)
    # After a restart it tries every waiting pod again, so that only the drain is left to start any.
    live.scheduler.start()
    come_to_rest(live, templates)
    live.scheduler.stop()
    state, saved = live.dump(), tmp_path / "state.json"
    saved.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": state}))

    options = [f"--{'delete-node' if scenario.deletes else 'drain'}={name}" for name in scenario.drained]
    main(["evaluate", str(saved), "-o", "json", *options])
    change = json.loads(capsys.readouterr().out)["change"]
    predicted = {field: change[field] for field in ("stopped", "started")}
    outcomes = [drain(live, scenario, templates)]
    while len(outcomes) <= REPEATS and outcomes[-1] != predicted:
        live.clear()
        live.create(state)
        outcomes.append(drain(live, scenario, templates))
    if len(outcomes) > 1 and outcomes[-1] == predicted:
        pytest.xfail(f"The state does not decide it, and koordui gives one of the scheduler's outcomes: {outcomes}")
    assert outcomes[0] == predicted, f"{scenario.features}, {options}, saved in {saved}: {outcomes}"
