"""`koordui demo` from end to end. The tests share one demo."""

import contextlib
import json
import os
import signal
import sqlite3
from types import SimpleNamespace

import psutil
import pytest
from django.contrib.auth.hashers import check_password

from koordui.cli.supervisor import commands
from koordui.sandbox.client import Client
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE
from quotas.engine.enforcement import BUDGET_GATE
from quotas.engine.records import BUDGETS
from tests.operations import remote
from tests.stack import eventually


@pytest.fixture(scope="module")
def shared_demo(koordui, tmp_path_factory):
    data = tmp_path_factory.mktemp("demo") / "data"
    elsewhere = {"KUBECONFIG": str(data / "none"), "REDIS_URL": f"unix://{data}/none", "DATABASE_URL": "none://"}
    running = koordui("demo", "--data-dir", data, "--nodes", 10, **elsewhere).serving().synced()
    issued = koordui("token", "admin", "--data-dir", data)
    assert issued.end() == 0, issued.output
    token = issued.output.strip()
    kubeconfig = data / "demo-cluster" / "kubeconfig"
    return SimpleNamespace(running=running, data=data, token=token, password=running.password, kubeconfig=kubeconfig)


@pytest.fixture
def demo(shared_demo, koordui):
    """It is started again if a test has stopped it."""
    if shared_demo.running.process.poll() is not None:
        shared_demo.running = koordui("demo", "--data-dir", shared_demo.data).serving().synced()
    return shared_demo


def child(demo, name):
    for process in demo.running.process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() in (name, f"koordui {name}"):
                return process
    return None


def test_it_prints_a_password_and_serves_in_control_mode(demo):
    assert len(demo.password) >= 16
    assert demo.running.cluster()["mode"] == "control"
    assert demo.data.stat().st_mode & 0o777 == 0o700


def generated_changes(demo):
    changes = demo.running.get("/api/v1/clusters/demo/changes/?limit=100", demo.token)["results"]
    return [change for change in changes if change["source"] == "api" and change["reason"].startswith("Generated")]


def test_it_gets_a_past(demo):
    eventually(lambda: demo.running.cluster()["generated_until"], timeout=150)
    assert len(generated_changes(demo)) == 5
    [schedule] = demo.running.get("/api/v1/clusters/demo/schedules/", demo.token)["results"]
    assert schedule["state"] == "active"


def test_its_gpu_nodes_offer_shares_of_cards(demo):
    def offered():
        return [node["status"]["allocatable"] for node in Client(demo.kubeconfig).list("Node")]

    eventually(lambda: all(("nvidia.com/gpu" in one) == ("koordinator.sh/gpu.shared" in one) for one in offered()))


def test_a_reclaim_starts_the_pod_of_the_team_that_is_owed(demo):
    send = remote.client(f"{demo.running.url}/api/v1/clusters/demo/quotas/vision/reclaim/", demo.token)
    pods = eventually(lambda: send("POST", "?dry_run=true", {}).json().get("preview"))["pod"]["pods"]
    assert send("POST", "?confirm=true", {"pods": pods}).status in (201, 202)
    client = Client(demo.kubeconfig)
    eventually(lambda: client.get("Pod", "vision-detector-0", "vision")["status"]["phase"] == "Running")
    assert set(pods.values()).isdisjoint(pod["metadata"]["uid"] for pod in client.list("Pod", "speech"))


def test_it_enforces_budgets_and_starts_the_waiting_pod_once_it_has_one(demo):
    client, quota, name = Client(demo.kubeconfig), "model-evaluation", "model-evaluation-benchmark-0"
    eventually(lambda: demo.running.get("/api/v1/clusters/demo/", demo.token)["enforcement"] == "on")
    assert client.get("Pod", name, "training")["spec"]["schedulingGates"] == [{"name": BUDGET_GATE}]
    budgets = json.loads(client.get("ElasticQuota", quota, "training")["metadata"]["annotations"][BUDGETS])
    raised = {"metadata": {"annotations": {BUDGETS: json.dumps(budgets | {"H100": "1"})}}}
    client.patch("ElasticQuota", quota, raised, "training")
    eventually(lambda: client.get("Pod", name, "training")["spec"].get("nodeName", "").startswith("gpu-h100"))


def test_a_lost_password_can_be_replaced(demo, koordui):
    replaced = koordui("password", "admin", "--data-dir", demo.data)
    assert replaced.end() == 0
    with contextlib.closing(sqlite3.connect(demo.data / "koordui.sqlite3")) as database:
        [(stored,)] = database.execute("SELECT password FROM auth_user WHERE username = 'admin'")
    assert check_password(replaced.output.strip(), stored)


def test_a_token_for_an_unknown_user_is_refused(demo, koordui):
    refused = koordui("token", "nobody", "--data-dir", demo.data)
    assert refused.end() == 1
    assert "no active user named 'nobody'" in refused.output


def test_a_new_ratio_changes_allocatable(demo):
    client = Client(demo.kubeconfig)
    policy = {"resource-amplification-config": '{"enable": true, "resourceAmplificationRatio": {"cpu": 2}}'}
    client.patch("ConfigMap", "slo-controller-config", {"data": policy}, KOORDINATOR_NAMESPACE)
    eventually(lambda: client.get("Node", "general-01")["status"]["allocatable"]["cpu"] == "124")


def test_metrics_keep_moving_but_for_the_stale_node(demo):
    def updated():
        return [metric["status"]["updateTime"] for metric in Client(demo.kubeconfig).list("NodeMetric")]

    before = updated()
    eventually(lambda: updated() != before)
    assert min(updated()) == min(before)


def test_a_second_start_on_the_same_folder_is_refused(demo, koordui):
    second = koordui("demo", "--data-dir", demo.data)
    assert second.end() == 1
    assert f"Another koordui (process {demo.running.process.pid}) is running" in second.output


def test_its_processes_are_forks_that_hold_none_of_the_supervisors_files(demo):
    supervisor = demo.running.process
    assert supervisor.num_threads() == 1
    assert [file.path for file in supervisor.open_files()] == [str(demo.data / "lock")]
    for process in (child(demo, name) for name in commands("")):
        assert process.cmdline() == supervisor.cmdline()
        assert os.getpgid(process.pid) == process.pid
        assert str(demo.data / "lock") not in [file.path for file in process.open_files()]


@pytest.mark.parametrize("name", ["beat", "redis-server", "web", "apply"])
def test_a_killed_process_is_restarted(demo, name):
    killed = child(demo, name)
    killed.kill()
    eventually(lambda: f"{name} was killed by signal 9; restarting it" in demo.running.output)
    eventually(lambda: child(demo, name) not in (None, killed))


def test_ctrl_c_leaves_nothing_and_the_next_start_keeps_the_data(demo, koordui):
    Client(demo.kubeconfig).patch("Node", "general-01", {"metadata": {"labels": {"kept": "yes"}}})
    assert demo.running.end(signal.SIGINT) == 0

    resized = koordui("demo", "--data-dir", demo.data, "--nodes", 20)
    assert resized.end() == 1
    assert "already holds a demo made with --nodes 10" in resized.output

    again = koordui("demo", "--data-dir", demo.data).serving().synced()
    assert again.get("/api/schema/", demo.token)["info"]["title"] == "koordui"
    assert again.password is None
    assert Client(demo.kubeconfig).get("Node", "general-01")["metadata"]["labels"]["kept"] == "yes"
    assert len(generated_changes(SimpleNamespace(running=again, token=demo.token))) == 5
    assert again.end(signal.SIGTERM) == 0
