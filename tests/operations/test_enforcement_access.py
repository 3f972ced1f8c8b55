"""A real koordui under the chart's service account, in a cluster that at first cannot enforce budgets."""

import re

from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.resources import RESOURCES
from tests.enforcement.scene import (
    KINDS,
    add_gpu_node,
    gates_if_created,
    gpu_pod,
    released,
    team,
)
from tests.operations import remote
from tests.operations.test_helm import NEEDED, apply, template
from tests.stack import eventually

ON = {"enforce_budgets": True}


def access_reviews(kube):
    counts = re.findall(
        r'^apiserver_request_total\{.*"selfsubjectaccessreviews".*\} (\d+)', kube.request("GET", "/metrics"), re.M
    )
    return sum(map(int, counts))


def test_without_the_api_or_the_permissions_it_is_refused_and_the_charts_switch_is_enough(koordui, finished, tmp_path):
    plane = ControlPlane(tmp_path / "plane", context="demo")
    plane.api_server.admission_policies = False
    with plane:
        kube = plane.client
        add_gpu_node(kube, "a", "A100")
        kube.create(team(budgets={"A100": 1}))
        apply(plane, template(**NEEDED).stdout)
        token = kube.request("POST", RESOURCES["ServiceAccount"].path("console", "koordui/token"), {})["status"][
            "token"
        ]
        kubeconfig = plane.api_server.write_kubeconfig("chart", token)
        arguments = "--data-dir", tmp_path / "data", "--kubeconfig", kubeconfig
        server = koordui("up", *arguments).serving().synced()
        send = remote.client(f"{server.url}/api/v1/clusters/demo", finished("token", "admin", *arguments[:2]).strip())

        def refusal():
            return send("PATCH", "/?confirm=true", ON).json().get("detail", "")

        eventually(lambda: "does not serve the MutatingAdmissionPolicy API" in refusal())
        assert "note  budgets: They are only reported." in finished("doctor", *arguments)

        plane.api_server.stop()
        plane.api_server.admission_policies = True
        plane.api_server.start()
        eventually(lambda: "set enforceBudgets=true in the Helm chart" in refusal(), timeout=90)
        asked = access_reviews(kube)
        finished("token", "admin", *arguments[:2])
        assert not [each for each in send("GET", "/findings/").json()["results"] if "policy_" in each["code"]]
        assert (send("GET", "/").json()["enforcement"], access_reviews(kube)) == ("off", asked)

        apply(plane, template(**NEEDED, enforceBudgets="true").stdout)
        eventually(lambda: not refusal())
        eventually(lambda: gates_if_created(kube, gpu_pod("p")))
        for name in "pq":
            kube.create(gpu_pod(name))
        eventually(lambda: list(released(kube).values()) == ["A100"])
        assert "ok    budgets: They are enforced." in finished("doctor", *arguments)
        assert send("PATCH", "/?confirm=true", {"enforce_budgets": False}).status == 200
        eventually(lambda: len(released(kube)) == 2 and not kube.list(KINDS[0]))
        assert server.end(15) == 0
