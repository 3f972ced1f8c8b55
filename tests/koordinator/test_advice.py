"""After a piece of advice from koordui's REST API is followed, the real scheduler starts as many pods as promised."""

import re
from random import Random

import pytest
import yaml

from koordui.core.quantity import UNIT, parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY
from quotas.engine.start.advice_hints import RECREATE_BEYOND_MINIMUM
from tests.koordinator.live_cluster import LiveCluster, node_of, scheduler_message
from tests.koordinator.scenarios import GANG, NAMESPACE, Scenario
from tests.people import API
from tests.stack import eventually

SEEDS = 8
CLUSTERS_TRIED = 20


class Operator:
    """Follows advice. Each method is named after a code, and uses only what the advice says."""

    def __init__(self, live, api, workload):
        self.live, self.kube, self.api, self.workload = live, live.kube, api, workload
        self.template = workload["spec"]["template"]
        self.keys = live.submit(workload)[0]

    def waiting(self):
        return [pod for key, pod in self.live.pods().items() if key in self.keys and not node_of(pod)]

    def can_follow(self, advice):
        return advice["starts"] and hasattr(self, advice["code"]) and "also do this" not in advice["message"]

    def change_quota(self, advice):
        fields = {}
        for adjustment in advice["suggestion"]:
            field, resource = adjustment["field"].split(".", 1)
            fields.setdefault(adjustment["quota"], {}).setdefault(field, {})[resource] = adjustment["after"]
        operations = [{"kind": "quota", "action": "update", "name": name, "fields": fields[name]} for name in fields]
        response = self.api.post(f"{API}/changes/?confirm=true", {"operations": operations})
        assert response.status_code in (200, 201), response.json()

    def create_pod_group(self, advice):
        self.kube.create(yaml.safe_load(advice["yaml"]))

    def uncordon(self, advice):
        for name in advice["nodes"]:
            self.kube.patch("Node", name, {"spec": {"unschedulable": False}})

    def free_node(self, advice):
        for namespace, name in (key.split("/") for key in advice["pods"]):
            self.kube.delete("Pod", name, namespace)

    delete_pending_pods = reclaim_borrowed = free_node

    def add_toleration(self, advice):
        added = yaml.safe_load(advice["yaml"])["tolerations"]
        self._patch_waiting(lambda spec: {"tolerations": spec["tolerations"] + added})

    def remove_gate(self, advice):
        self._patch_waiting(lambda spec: {"schedulingGates": None})

    def lower_min_available(self, advice):
        minimum = re.search(r"from \d+ to (\d+)", advice["message"])[1]
        if "PodGroup" in advice["message"]:
            self.kube.patch("PodGroup", "gang", {"spec": {"minMember": int(minimum)}}, NAMESPACE)
        else:
            self.template["metadata"]["annotations"][GANG + "min-available"] = minimum
            self.create_again()

    def relax_pod_affinity(self, advice):
        del self.template["spec"]["affinity"]["podAffinity"]
        self.create_again()

    def relax_pod_anti_affinity(self, advice):
        del self.template["spec"]["affinity"]["podAntiAffinity"]
        self.create_again()

    def relax_spread(self, advice):
        (constraint,) = self.template["spec"]["topologySpreadConstraints"]
        constraint["whenUnsatisfiable"] = "ScheduleAnyway"
        if "minDomains" in advice["message"]:
            constraint.pop("minDomains", None)
        self.create_again()

    def relax_host_ports(self, advice):
        del self.template["spec"]["containers"][0]["ports"]
        self.create_again()

    def request_less(self, advice):
        resources = self.template["spec"]["containers"][0]["resources"]
        most = advice["requests"]
        # The manifest has cpu and memory, which a profile turns into batch resources.
        if BATCH_CPU in most:
            most["cpu"] = f"{parse_quantity(most[BATCH_CPU]) // UNIT}m"
        if BATCH_MEMORY in most:
            most["memory"] = most[BATCH_MEMORY]
        # The advice is for the whole pod, so the main container gets all of it.
        for helper in self.template["spec"].get("initContainers", ()) if "cpu" in most else ():
            helper["resources"] = {}
        for amounts in resources.values():
            amounts |= {name: amount for name, amount in most.items() if name in amounts}
        self.create_again()

    def _patch_waiting(self, edit):
        for pod in self.waiting():
            self.kube.patch("Pod", pod["metadata"]["name"], {"spec": edit(pod["spec"])}, NAMESPACE)

    def create_again(self):
        names = {pod["metadata"]["name"] for pod in self.waiting()}
        for name in names:
            self.kube.delete("Pod", name, NAMESPACE)
        self.live.submit(self.workload, only=names)


def waiting_workload(live, stack, api, scenario):
    """koordui's answer for the scenario's workload, once the scheduler is done with it. None if no pod waits."""
    live.populate(scenario)
    # Until it restarts, the scheduler counts the Reservations that it placed as load. koordui leaves that unchecked.
    live.scheduler.start()
    operator = Operator(live, api, scenario.workload)
    live.settle_with_retries(operator.keys)
    if not operator.waiting():
        return operator, None
    stack.settle()
    names = {pod["metadata"]["name"] for pod in operator.waiting()}
    answers = (api.get(f"{API}/pending/{row['id']}/").json() for row in api.get(f"{API}/pending/").json()["results"])
    return operator, next(answer for answer in answers if {key.split("/")[-1] for key in answer["pods"]} == names)


def test_the_pods_start_after_the_advice_is_followed(seed, stack, api, start_manager, scheduler):
    random, live = Random(seed), LiveCluster(scheduler)
    always = [["quotas"], [], ["quotas", "gang"], ["gang"]][seed % 4]
    start_manager()
    for attempt in range(CLUSTERS_TRIED):
        scenario = Scenario(seed * CLUSTERS_TRIED + attempt, always, never=["templates"])
        operator, answer = waiting_workload(live, stack, api, scenario)
        if offered := [advice for advice in (answer or {}).get("advice", ()) if operator.can_follow(advice)]:
            break
        live.clear()
    else:
        pytest.fail(f"None of {CLUSTERS_TRIED} clusters had a waiting workload with advice that starts it.")

    advice = offered[0] if "quotas" in always else random.choice(offered)
    print(f"Features: {sorted(scenario.features)}\n{answer['start']['summary']}\n{advice['code']}: {advice['message']}")
    assert answer["start"]["pods"] == 0
    before = len(operator.waiting())
    getattr(operator, advice["code"])(advice)

    def started():
        live.settle()
        print("Still waiting:", scheduler.queues(), {scheduler_message(pod) for pod in operator.waiting()})
        return before - len(operator.waiting())

    # The scheduler is not restarted here, so the fix itself must make it try the pods again.
    if RECREATE_BEYOND_MINIMUM in advice["message"]:
        eventually(lambda: started() or len(operator.waiting()) < len(operator.keys), timeout=20)
        operator.create_again()
    eventually(lambda: started() >= advice["starts"], timeout=20)
    assert started() == advice["starts"]
