"""A real koordui under the chart's service account, in a cluster that at first cannot enforce budgets."""

import re
from datetime import datetime, timedelta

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

LATER = timedelta(seconds=7)
ON, OFF = {"enforce_budgets": True}, {"enforce_budgets": False}


def checks_made(kube):
    """How many access reviews the API server has answered, and how many requests it has forbidden."""
    series = r'apiserver_request_total\{.*"selfsubjectaccessreviews"|authorization_attempts_total\{result="no-opinion"'
    return sum(map(int, re.findall(rf"^(?:{series}).* (\d+)$", kube.request("GET", "/metrics"), re.MULTILINE)))


def restart(api_server, feature_flags):
    api_server.stop()
    api_server.feature_flags = feature_flags
    api_server.start()


def test_without_the_api_or_the_permissions_it_is_refused_and_the_charts_switch_is_enough(koordui, finished, tmp_path):
    plane = ControlPlane(tmp_path / "plane", context="demo")
    flags, plane.api_server.feature_flags = plane.api_server.feature_flags, {}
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
        server = koordui("up", *arguments, KOORDUI_TICK_SECONDS="0.2").serving().synced()
        send = remote.client(f"{server.url}/api/v1/clusters/demo", finished("token", "admin", *arguments[:2]).strip())

        def refusal():
            return send("PATCH", "/?confirm=true", ON).json().get("detail", "")

        eventually(lambda: "does not serve the MutatingAdmissionPolicy API" in refusal())
        assert "note  budgets: They are only reported." in finished("doctor", *arguments)

        restart(plane.api_server, {"runtime-config": flags["runtime-config"]})
        eventually(lambda: "set enforceBudgets=true in the Helm chart" in refusal(), timeout=90)
        asked = checks_made(kube)
        # With the permissions, the worker would look for the policy in this time.
        since = server.cluster()["seen"]
        eventually(lambda: datetime.fromisoformat(server.cluster()["seen"]) > datetime.fromisoformat(since) + LATER)
        assert not [finding for finding in send("GET", "/findings/").json()["results"] if "policy_" in finding["code"]]
        assert (send("GET", "/").json()["enforcement"], checks_made(kube)) == ("off", asked)

        apply(plane, template(**NEEDED, enforceBudgets="true").stdout)
        eventually(lambda: "would store the policy and ignore it" in refusal())
        restart(plane.api_server, flags)
        eventually(lambda: not refusal(), timeout=90)
        eventually(lambda: gates_if_created(kube, gpu_pod("p")))
        for name in "pq":
            kube.create(gpu_pod(name))
        eventually(lambda: list(released(kube).values()) == ["A100"])
        assert "ok    budgets: They are enforced." in finished("doctor", *arguments)
        assert send("PATCH", "/?confirm=true", OFF).status == 200
        eventually(lambda: len(released(kube)) == 2 and not kube.list(KINDS[0]))

        assert send("PATCH", "/?confirm=true", ON).status == 200
        eventually(lambda: send("GET", "/").json()["enforcement"] == "on")
        apply(plane, template(**NEEDED).stdout)
        eventually(lambda: "set `enforceBudgets=true`" in str(send("GET", "/findings/").json()))
        assert "FAIL  enforceBudgets access" in finished("doctor", *arguments, status=1)
        assert send("PATCH", "/", OFF).status == 200
        eventually(lambda: "cannot remove the policy" in str(send("GET", "/findings/").json()))
        assert "stop trying" in send("PATCH", "/", OFF).json()["detail"]
        assert send("PATCH", "/?confirm=true", OFF).status == 200
        eventually(lambda: send("GET", "/").json()["enforcement"] == "off")
        assert server.end(15) == 0
