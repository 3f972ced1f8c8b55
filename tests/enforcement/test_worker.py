"""The whole koordui enforces budgets on a real API server. No scheduler runs, so a released pod stays pending."""

import contextlib
import os
import re
import subprocess
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.cluster.client import api_for
from koordui.cluster.leases import HeldLease, LeaseLost, lease
from koordui.core.pods import POD
from koordui.sandbox.client import concurrently
from koordui.sandbox.programs import find
from koordui.sandbox.resources import manifest
from quotas.enforcement import gates, releasing
from quotas.enforcement.models import STALLED_AFTER, EnforcementStatus, PodNarrowing
from quotas.engine.enforcement import BUDGET_GATE
from tests import builders, people
from tests.enforcement.scene import (
    KINDS,
    POLICY,
    add_gpu_node,
    enforce,
    findings,
    gang,
    gates_if_created,
    gates_of,
    gpu_pod,
    metric,
    model_of,
    released,
    set_budgets,
    state,
    switch,
    team,
)
from tests.people import API
from tests.stack import eventually, is_gating


@pytest.fixture
def enforcing(stack, kube, api, cluster):
    """The team may have no H100, and three of the eight A100s."""
    add_gpu_node(kube, "a", "A100")
    add_gpu_node(kube, "h", "H100")
    kube.create(team(budgets={"H100": 0, "A100": 3}))
    enforce(stack, api)
    cluster.refresh_from_db()


def decided(stack, cluster):
    """Wait until the worker has made a whole pass over the cluster as it is now."""
    for _ in range(2):
        stack.settle()
        since = timezone.now()
        eventually(lambda since=since: EnforcementStatus.of(cluster).worked > since)


def test_a_burst_spends_the_budget_once_and_the_rest_follow_as_it_frees(stack, kube, api, cluster, enforcing):
    concurrently(kube.create, [gpu_pod(f"p{index}") for index in range(40)])
    decided(stack, cluster)
    first = released(kube)
    assert Counter(first.values()) == {"A100": 3}
    assert (metric(api, "gated_pods"), metric(api, "gated_pods_stuck")) == (37, 0)
    assert "pods_not_released" not in findings(api)

    kube.delete("Pod", min(first), "default")
    set_budgets(kube, {"H100": 2, "A100": 3})
    decided(stack, cluster)
    assert Counter(released(kube).values()) == {"A100": 3, "H100": 2}

    set_budgets(kube, {})
    eventually(lambda: len(released(kube)) == 39 and not gates_if_created(kube, gpu_pod("new")))
    assert not AuditEntry.objects.filter(action="cluster.restore_policy").exists()


def test_a_gang_is_narrowed_whole_before_any_gate_is_lifted_and_other_gates_stay(stack, kube, enforcing):
    version, pods = next(kube.pages("Pod"))["metadata"]["resourceVersion"], gang("g")
    for pod in pods:
        kube.create(pod)
    models = {}
    for event in kube.watch("Pod", version):
        if event["type"] != "BOOKMARK":
            models[event["object"]["metadata"]["name"]] = model_of(event["object"])
            if not gates_of(event["object"]):
                break
    assert list(models.values()) == ["A100"] * 3

    eventually(lambda: len(released(kube)) == 3)
    kube.create(gpu_pod("queued", spec={"schedulingGates": [{"name": "first"}, {"name": "second"}]}))
    set_budgets(kube, {})
    eventually(lambda: gates_of(kube.get("Pod", "queued", "default")) in (["first", "second"], []))
    assert gates_of(kube.get("Pod", "queued", "default")) == ["first", "second"]


def test_nodes_without_a_model_are_selected_by_adding_to_every_affinity_term(stack, kube, enforcing):
    offers = {"cpu": 8, "pods": 10, "nvidia.com/gpu": 2}
    kube.create(builders.node("plain", allocatable=offers, labels={"zone": "x"}))
    set_budgets(kube, {"H100": 0, "A100": 0})
    stack.settle()
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "xy"] + [{}]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    kube.create(gpu_pod("zoned", spec={"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}))
    kube.create(gpu_pod("anywhere"))

    eventually(lambda: len(released(kube)) == 2)
    selections = [
        [[rule["operator"] for rule in term.get("matchExpressions", ())] for term in selector["nodeSelectorTerms"]]
        for selector in (pod["spec"]["affinity"]["nodeAffinity"][required] for pod in kube.list("Pod"))
    ]
    assert selections == [[["DoesNotExist"]], [["In", "DoesNotExist"], ["In", "DoesNotExist"], []]]


@pytest.mark.parametrize("patches_before_crash", range(7))
def test_a_crash_with_a_lagging_mirror_does_not_overspend(
    stack, kube, cluster, enforcing, monkeypatch, patches_before_crash
):
    """The gang takes three narrowings and three lifts. Then a pod arrives that comes before it in the queue."""
    api, sent = api_for(cluster), []
    monkeypatch.setattr(releasing, "GANG_QUIET_SECONDS", 0)

    def write_until_crash(*request, write=api.write):
        if len(sent) >= patches_before_crash:
            raise SystemExit
        sent.append(write(*request))

    with lease(f"budgets/{cluster.pk}", wait=60) as held:
        for pod in gang("g"):
            kube.create(pod)
        stack.settle()
        with stack.paused("watcher"):
            with monkeypatch.context() as patch:
                patch.setattr(gates, "MAX_IN_FLIGHT", 1)
                patch.setattr(api, "write", write_until_crash)
                with pytest.raises(SystemExit) if patches_before_crash < 6 else contextlib.nullcontext():
                    releasing.release_pods(cluster, held)
            assert len(released(kube)) == max(patches_before_crash - 3, 0)

            urgent = POD.read(kube.create(gpu_pod("urgent", priority_class="koord-prod")))
            mirrored = releasing.pending_pods(cluster)
            monkeypatch.setattr(releasing, "pending_pods", lambda _: [urgent, *mirrored])
            releasing.release_pods(cluster, held)
            assert released(kube) == {"g-0": "A100", "g-1": "A100", "g-2": "A100"}
    decided(stack, cluster)
    assert len(released(kube)) == 3
    assert not PodNarrowing.objects.exists()


def test_a_worker_that_lost_its_lease_patches_nothing(stack, kube, cluster, enforcing):
    with lease(f"budgets/{cluster.pk}", wait=60):
        kube.create(gpu_pod("p"))
        stack.settle()
        with pytest.raises(LeaseLost):
            releasing.release_pods(cluster, HeldLease(f"budgets/{cluster.pk}"))
        assert model_of(kube.get("Pod", "p", "default")) is None


def test_a_new_pod_with_the_same_name_is_not_patched(stack, kube, cluster, enforcing):
    with lease(f"budgets/{cluster.pk}", wait=60) as held:
        kube.create(gpu_pod("p"))
        stack.settle()
        with stack.paused("watcher"):
            kube.delete("Pod", "p", "default")
            kube.create(gpu_pod("p", requests={"nvidia.com/gpu": 8}))
            assert releasing.release_pods(cluster, held) == {}
    decided(stack, cluster)
    pod = kube.get("Pod", "p", "default")
    assert (gates_of(pod), model_of(pod)) == ([BUDGET_GATE], None)


def test_a_refused_patch_is_reported_and_keeps_the_whole_gang_gated(stack, kube, api, enforcing):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}
    validation = {"expression": "object.metadata.name != 'g-1'", "message": "g-1 is locked"}
    spec = {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}
    first, second, third = gang("g")
    kube.create(second)
    kube.create(manifest("ValidatingAdmissionPolicy", "lock", spec=spec))
    binding = {"policyName": "lock", "validationActions": ["Deny"]}
    kube.create(manifest("ValidatingAdmissionPolicyBinding", "lock", spec=binding))

    def is_locked():
        with contextlib.suppress(OSError):
            return not kube.patch("Pod", "g-1?dryRun=All", {"metadata": {"labels": {"a": "b"}}}, "default")
        return True

    eventually(is_locked)
    kube.create(first)
    kube.create(third)

    assert "g-1 is locked" in eventually(lambda: findings(api).get("pods_not_released"))["detail"]
    assert (released(kube), metric(api, "gated_pods_stuck")) == ({}, 1)
    kube.delete("ValidatingAdmissionPolicyBinding", "lock")
    eventually(lambda: len(released(kube)) == 3 and "pods_not_released" not in findings(api))


def test_the_policy_follows_the_quotas_and_is_restored(stack, kube, api, enforcing):
    kube.create(manifest("Namespace", "lab"))
    kube.create(team("division", {"H100": 1}, is_parent=True))
    kube.create(team("child", parent="division", namespaces=["lab"]))
    eventually(lambda: gates_if_created(kube, gpu_pod("p", "child")))
    eventually(lambda: gates_if_created(kube, gpu_pod("p", None, namespace="lab")))
    specs = [kube.get(kind, POLICY)["spec"] for kind in KINDS]

    def restored():
        return [[stored["spec"] for stored in kube.list(kind)] for kind in KINDS] == [[spec] for spec in specs]

    for damage in (
        lambda: kube.delete(KINDS[0], POLICY),
        lambda: kube.delete(KINDS[1], POLICY),
        lambda: kube.patch(KINDS[0], POLICY, {"spec": {"matchConditions": [{"name": "no", "expression": "false"}]}}),
        lambda: kube.patch(
            KINDS[1], POLICY, {"spec": {"matchResources": {"objectSelector": {"matchLabels": {"a": "b"}}}}}
        ),
    ):
        damage()
        eventually(lambda: restored() and state(api) == "on")
    assert AuditEntry.objects.filter(action="cluster.restore_policy").count() == 4


def test_switching_off_lifts_every_gate_across_a_restart_even_a_late_one(stack, kube, api, cluster, enforcing):
    concurrently(kube.create, [gpu_pod(f"p{index}") for index in range(6)])
    decided(stack, cluster)
    refused = api.patch(f"{API}/", {"enforce_budgets": False})
    assert refused.status_code == 409
    assert "lift its gate from 3 pods" in refused.json()["detail"]

    stack.stop("control")
    stack.stop("watcher")
    cluster.update(frozen=True, held=True)
    switch(api, False)
    kube.create(gpu_pod("meanwhile"))
    assert state(api) == "stopping"
    stack.start("control")
    eventually(lambda: not kube.list(KINDS[0]) and not kube.list(KINDS[1]), timeout=90)
    # As an API server that has not yet heard of the deletion would store it.
    kube.create(gpu_pod("late", spec={"schedulingGates": [{"name": "other"}, {"name": BUDGET_GATE}]}))

    eventually(lambda: state(api) == "off")
    assert len(released(kube)) == 8
    assert gates_of(kube.get("Pod", "late", "default")) == ["other"]


def test_pods_are_released_while_frozen_and_held_but_a_hold_writes_no_policy(stack, kube, api, cluster, enforcing):
    cluster.update(frozen=True, held=True)
    kube.create(gpu_pod("p"))
    eventually(lambda: released(kube) == {"p": "A100"})

    kube.delete(KINDS[0], POLICY)
    assert "resumed automation" in eventually(lambda: findings(api).get("policy_not_written"))["detail"]
    decided(stack, cluster)
    assert (kube.list(KINDS[0]), metric(api, "budget_policy_wrong")) == ([], 1)
    assert [error["code"] for error in api.patch(f"{API}/", {"held": False}).json()["errors"]] == ["policy_write"]
    assert api.patch(f"{API}/?confirm=true", {"held": False}).status_code == 200
    eventually(lambda: kube.list(KINDS[0]) and state(api) == "on")


def forget_enforcement(cluster, **status):
    """Leave the database as an empty one, or a backup, would be."""
    with lease(f"budgets/{cluster.pk}", wait=60):
        cluster.update(enforce_budgets=False, held=True)
        EnforcementStatus.objects.all().delete()
        if status:
            EnforcementStatus.of(cluster).update(**status)


@pytest.mark.parametrize("adopt", [True, False])
def test_a_database_that_does_not_enforce_touches_nothing_until_an_admin_decides(
    stack, kube, api, cluster, enforcing, adopt
):
    # The second backup was taken in the middle of an earlier switch off.
    forget_enforcement(cluster, **({} if adopt else {"switched_off": timezone.now() - timedelta(days=1)}))
    stored = kube.get(KINDS[0], POLICY)
    kube.create(gpu_pod("p"))
    eventually(lambda: {"policy_unmanaged", "pods_not_released"} <= findings(api).keys())
    assert (state(api), metric(api, "gated_pods_stuck"), metric(api, "budget_policy_wrong")) == ("unmanaged", 1, 1)
    assert (kube.get(KINDS[0], POLICY), released(kube)) == (stored, {})

    switch(api, adopt)
    eventually(lambda: state(api) == ("on" if adopt else "off"))
    eventually(lambda: released(kube) == {"p": "A100" if adopt else None})
    assert len(kube.list(KINDS[0])) == adopt
    stack.settle()
    assert not {"policy_unmanaged", "pods_not_released"} & findings(api).keys()


def test_a_stopped_worker_is_reported_and_the_manuals_commands_free_the_pods(stack, kube, api, cluster, enforcing):
    kube.create(team("neighbour", {"H100": 0}))
    eventually(lambda: gates_if_created(kube, gpu_pod("p", "neighbour")))
    stack.stop("control")
    kube.create(manifest("Namespace", "lab"))
    kube.create(gpu_pod("ours", namespace="lab"))
    kube.create(gpu_pod("theirs", "neighbour", spec={"schedulingGates": [{"name": "other"}]}))
    kube.create(gpu_pod("free", "unknown"))
    stack.settle()
    EnforcementStatus.of(cluster).update(worked=timezone.now() - STALLED_AFTER)
    assert "control worker" in findings(api)["pods_not_released"]["detail"]
    assert metric(api, "gated_pods_stuck") == 2
    member = people.rest(people.user("member", "viewer", quota="team"))
    assert (findings(member)["pods_not_released"]["count"], metric(member, "gated_pods")) == (1, 1)
    assert "theirs" not in str(findings(member))
    pending = people.session(people.user("reader", "viewer")).get(f"/clusters/{cluster}/pending/").content.decode()
    assert "koordui is not releasing pods now" in pending

    [script] = re.findall(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/budgets.md").read_text(), re.DOTALL)
    environment = {
        "PATH": f"{find('kubectl').parent}{os.pathsep}{os.environ['PATH']}",
        "KUBECONFIG": str(stack.plane.kubeconfig),
        "KUBECACHEDIR": str(stack.plane.folder / "kubectl"),
    }
    subprocess.run(["sh", "-eu", "-c", script], env=environment, check=True)

    assert [gates_of(pod) for pod in kube.list("Pod")] == [[], ["other"], []]
    assert not (is_gating(kube) or kube.list(KINDS[0]) or kube.list(KINDS[1]))
