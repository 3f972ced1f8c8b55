"""The watcher follows the ConfigMaps that Koordinator's programs read, on a real API server."""

import json
from datetime import timedelta

from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Pin
from koordui.cluster.models import Cluster, MirroredObject
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from tests import installations, people
from tests.people import API
from tests.stack import eventually

POLICY = f"{API}/node-policies/colocation/"


def policies(name, namespace, minutes):
    text = json.dumps({"enable": True, "degradeTimeMinutes": minutes})
    return manifest("ConfigMap", name, namespace, data={"colocation-config": text})


def minutes_in(kube, name, namespace):
    return json.loads(kube.get("ConfigMap", name, namespace)["data"]["colocation-config"])["degradeTimeMinutes"]


def findings(api):
    return {finding["code"]: finding["detail"] for finding in api.get(f"{API}/findings/").json()["results"]}


def test_reads_and_writes_follow_the_manager_and_nothing_crosses_over(stack, kube, api, admin):
    usual, own = ("slo-controller-config", KOORDINATOR_NAMESPACE), ("followed", "default")
    kube.create(policies(*usual, 5))
    kube.create(policies(*own, 7))
    stack.settle()

    def put(minutes, query=""):
        return api.put(f"{POLICY}?confirm=true{query}", {"enable": True, "degradeTimeMinutes": minutes})

    assert api.post(f"{API}/pins/", {"kind": "policy", "name": "colocation"}).status_code == 201
    assert put(6, f"&expires_at={timezone.now() + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}").status_code == 200
    loan = Change.objects.latest("pk")
    assert put(7, "&propose=true").status_code == 202
    proposal = Change.objects.latest("pk")

    kube.create(installations.manager("--config-namespace=default", "--slo-config-name", "followed"))
    kube.create(installations.deployment("unrelated", namespace="default"))
    stack.settle()

    assert api.get(f"{API}/").json()["policy_config_map"] == "default/followed"
    assert api.get(POLICY).json()["degradeTimeMinutes"] == 7
    assert not MirroredObject.objects.filter(name__in=["unrelated", "slo-controller-config"]).exists()
    assert not Change.objects.filter(source="outside", pk__gt=proposal.pk).exists()
    assert AuditEntry.objects.get(action="cluster.update").after == {"policy_config_map": "default/followed"}
    assert "default/followed" in Pin.objects.get().stopped
    approver = people.rest(people.user("second", "admin"))
    for action in (f"{proposal.pk}/approve", f"{loan.pk}/revert"):
        refused = approver.post(f"{API}/changes/{action}/?confirm=true")
        assert (refused.status_code, refused.json()["errors"][0]["code"]) == (409, "config_map_moved")

    for change in (proposal, loan):
        page = people.session(admin).get(change.get_absolute_url())
        assert "which no longer holds the node policies" in page.text
    assert "default/followed" in people.session(admin).get(f"{loan.get_absolute_url()}revert/").text

    # The old loan is no part of a new one.
    assert put(8, f"&expires_at={timezone.now() + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}").status_code == 200
    assert minutes_in(kube, *own) == 8
    assert api.post(f"{API}/changes/{Change.objects.latest('pk').pk}/revert/?confirm=true").status_code == 201

    # These were queued, or came due, while the manager moved.
    Change.objects.filter(pk=loan.pk).update(expires_at=timezone.now())
    Change.objects.filter(pk=proposal.pk).update(state="queued", progressed=timezone.now())
    eventually(lambda: Change.objects.get(pk=proposal.pk).state == "conflict")
    eventually(lambda: Change.objects.get(pk=loan.pk).loan == "stuck")
    assert (minutes_in(kube, *usual), minutes_in(kube, *own)) == (6, 7)

    kube.delete("Deployment", "koord-manager", KOORDINATOR_NAMESPACE)
    stack.settle()
    assert api.get(POLICY).json()["degradeTimeMinutes"] == 6
    assert api.post(f"{API}/changes/{loan.pk}/revert/?confirm=true").status_code == 201
    assert (minutes_in(kube, *usual), minutes_in(kube, *own)) == (5, 7)


def test_an_edited_scheduler_configuration_counts_once_the_leader_has_restarted(stack, kube, api, cluster):
    home, row = KOORDINATOR_NAMESPACE, Cluster.objects.filter(pk=cluster.pk)

    def start(name, seconds_ago):
        kube.patch_status("Pod", name, installations.running_since(seconds_ago), home)

    def expect(monitors, *codes):
        eventually(lambda: [note.code for note in row.get().detection_notes] == list(codes))
        assert row.get().config.monitor_all_quotas is monitors

    kube.create(manifest("ConfigMap", "own", home, data={"file": installations.scheduler_text(monitorAllQuotas=True)}))
    kube.create(installations.scheduler(config_map="own", key="file"))
    kube.create(manifest("Lease", "koord-scheduler", home, spec={"holderIdentity": "b_0a1b"}))
    for name in "ab":
        kube.create(installations.scheduler_pod(name))
        start(name, 600)
    stack.settle()
    expect(True, "scheduler_restart_unseen")
    assert "never saw the earlier text" in findings(api)["scheduler_restart_unseen"]

    for name in "ab":
        start(name, 0)
    expect(True)
    seen = row.get().seen
    eventually(lambda: row.get().seen > seen + timedelta(seconds=1))
    kube.patch("ConfigMap", "own", {"data": {"file": installations.scheduler_text()}}, home)
    expect(True, "scheduler_restart_pending")
    assert f"rollout restart -n {home} deployment/koord-scheduler" in findings(api)["scheduler_restart_pending"]
    stack.stop("watcher")
    stack.start("watcher")
    start("b", 0)
    expect(False, "scheduler_restart_standby")
    start("a", 0)
    expect(False)
