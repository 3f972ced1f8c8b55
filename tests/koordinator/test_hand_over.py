"""koordui leaves control mode when a real koord-manager starts, and no Node loses a resource on the way."""

from tests.koordinator.test_node_resources import written
from tests.noderesources.machines import BATCH_CPU, GPU, MID_CPU, add_gpus, add_node, offered, report, set_policy
from tests.people import API
from tests.stack import eventually


def writers_of_mid(node):
    return {entry["manager"] for entry in node["metadata"]["managedFields"] if MID_CPU in str(entry["fieldsV1"])}


def test_koord_manager_takes_over_from_control_mode(stack, kube, api, start_manager):
    set_policy(kube)
    add_node(kube, "a")
    add_node(kube, "b")
    add_gpus(kube, "a", True, True, False)
    stack.settle()
    assert api.patch(f"{API}/?confirm=true", {"mode": "control"}).status_code == 200
    eventually(lambda: offered(kube, "a") == offered(kube, "b") == "12k" and offered(kube, "a", GPU) == "200")
    assert writers_of_mid(kube.get("Node", "a")) == {"koordui"}
    before, version = written(kube), next(kube.pages("Node"))["metadata"]["resourceVersion"]

    start_manager("noderesource", "nodemetric", takes_lease=True)
    eventually(lambda: api.get(f"{API}/").json()["mode"] == "observe")
    stack.settle()
    assert written(kube) == before

    kube.patch_status("NodeMetric", "a", report("20"))
    eventually(lambda: offered(kube, "a") == "20k")
    assert writers_of_mid(kube.get("Node", "a")) == {"koordinator-manager"}
    for event in kube.watch("Node", version):
        if event["type"] != "BOOKMARK":
            allocatable = event["object"]["status"]["allocatable"]
            assert allocatable[BATCH_CPU] == "57k"
            assert allocatable[MID_CPU] in ("12k", "20k")
            if allocatable[MID_CPU] == "20k":
                break

    stack.settle()
    assert [node["agrees"] for node in api.get(f"{API}/nodes/").json()["results"]] == [True, True]
    refused = api.patch(f"{API}/?confirm=true", {"mode": "control"})
    assert [error["code"] for error in refused.json()["errors"]] == ["manager_present"]
