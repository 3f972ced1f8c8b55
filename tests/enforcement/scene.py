"""A cluster with two GPU models, and a team that has budgets for them."""

import json

from koordui.sandbox.resources import manifest
from noderesources.engine.records import GPU_MODEL
from quotas.engine.enforcement import BUDGET_GATE
from quotas.engine.records import BUDGETS
from tests import builders
from tests.people import API
from tests.quotas.scene import GPU
from tests.stack import eventually, is_gating

POLICY = "koordui-budgets"
KINDS = "MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding"


def add_gpu_node(kube, name, model, cards=8):
    shares = {f"koordinator.sh/{kind}": 100 * cards for kind in ("gpu", "gpu-core", "gpu-memory-ratio", "gpu.shared")}
    offers = {"cpu": 64, "memory": "256Gi", "pods": 110, GPU: cards, "koordinator.sh/gpu-memory": f"{80 * cards}Gi"}
    kube.create(builders.node(name, allocatable=offers | shares, labels={GPU_MODEL: model}))
    each = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
    each["koordinator.sh/gpu-memory"] = "80Gi"
    devices = [{"type": "gpu", "id": str(n), "minor": n, "health": True, "resources": each} for n in range(cards)]
    kube.create(manifest("Device", name, labels={GPU_MODEL: model}, spec={"devices": devices}))


def team(name="team", budgets=None, **fields):
    annotations = {} if budgets is None else {BUDGETS: json.dumps(budgets)}
    return builders.quota(name, max={"cpu": 1000, GPU: 1000}, annotations=annotations, **fields)


def set_budgets(kube, budgets, name="team"):
    kube.patch("ElasticQuota", name, {"metadata": {"annotations": {BUDGETS: json.dumps(budgets)}}}, "default")


def gpu_pod(name, quota="team", spec=None, **fields):
    spec = {"schedulerName": "koord-scheduler"} | (spec or {})
    pod = builders.pod(name, **{"requests": {GPU: 1}} | fields, quota=quota, spec=spec)
    del pod["status"]
    return pod


def gang(name, size=3):
    annotations = {
        "gang.scheduling.koordinator.sh/name": name,
        "gang.scheduling.koordinator.sh/min-available": str(size),
    }
    return [gpu_pod(f"{name}-{index}", annotations=annotations, owner=f"Job/{name}") for index in range(size)]


def gates_of(pod):
    return [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]


def gates_if_created(kube, pod):
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods?dryRun=All"
    return gates_of(kube.request("POST", path, pod))


def model_of(pod):
    return pod["spec"].get("nodeSelector", {}).get(GPU_MODEL)


def released(kube):
    """The model of each pod that does not have koordui's gate."""
    return {pod["metadata"]["name"]: model_of(pod) for pod in kube.list("Pod") if BUDGET_GATE not in gates_of(pod)}


def state(api):
    return api.get(f"{API}/").json()["enforcement"]


def findings(api):
    return {finding["code"]: finding for finding in api.get(f"{API}/findings/").json()["results"]}


def metric(api, name):
    [line] = [
        line for line in api.get("/metrics").content.decode().splitlines() if line.startswith(f"koordui_{name}{{")
    ]
    return float(line.rpartition(" ")[2])


def switch(api, on):
    response = api.patch(f"{API}/?confirm=true", {"enforce_budgets": on})
    assert response.status_code == 200, response.json()


def enforce(stack, api):
    stack.settle()
    # Just after its start, the control worker may need longer to answer than a request waits.
    eventually(lambda: api.patch(f"{API}/?dry_run=true", {"enforce_budgets": True}).status_code == 200)
    switch(api, True)
    eventually(lambda: state(api) == "on" and is_gating(stack.plane.client))
