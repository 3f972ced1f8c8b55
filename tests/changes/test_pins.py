import json

import pytest
from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from koordui.changes.models import Pin
from koordui.changes.pins import MOST_RESTORES
from koordui.changes.tasks import automate
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from tests import people
from tests.browsing import assert_accessible
from tests.people import API, PAGES
from tests.stack import eventually

pytestmark = pytest.mark.usefixtures("family")


def pin(api, name="team-a", kind="quota"):
    return api.post(f"{API}/pins/", {"kind": kind, "name": name})


def test_a_policy_survives_a_helm_upgrade(stack, kube, api):
    ours = json.dumps({"enable": True, "midUnallocatedPercent": 30})
    kube.create(manifest("ConfigMap", "slo-controller-config", KOORDINATOR_NAMESPACE, data={"colocation-config": ours}))
    stack.settle()
    assert pin(api, "colocation", "policy").status_code == 201

    chart = {"colocation-config": '{"enable": true}', "cpu-burst-config": "{}"}
    kube.patch("ConfigMap", "slo-controller-config", {"data": chart}, KOORDINATOR_NAMESPACE)

    eventually(lambda: AuditEntry.objects.filter(source="pin", object="colocation", outcome="applied").exists())
    data = kube.get("ConfigMap", "slo-controller-config", KOORDINATOR_NAMESPACE)["data"]
    assert data == chart | {"colocation-config": ours}


def test_a_change_made_here_moves_the_pin_and_a_deletion_elsewhere_is_undone(stack, kube, api, cluster, spec):
    pin(api)
    api.patch(f"{API}/quotas/team-a/", {"max": {"cpu": "30"}})
    automate(cluster.pk)
    assert not AuditEntry.objects.filter(source="pin").exists()

    kube.delete("ElasticQuota", "team-a", "default")
    eventually(lambda: AuditEntry.objects.filter(source="pin", action="quota.create", outcome="applied").exists())
    assert spec("team-a")["max"] == {"cpu": "30"}
    automate(cluster.pk)
    assert AuditEntry.objects.filter(source="pin").count() == 1

    api.delete(f"{API}/quotas/team-a/")
    assert api.get(f"{API}/pins/").json()["count"] == 0


def test_it_stops_when_the_other_writer_insists(api, cluster, spec, kubectl_edit):
    pin(api)
    for attempt in range(MOST_RESTORES + 1):
        kubectl_edit("team-a", max={"cpu": "9"})
        eventually(lambda: automate(cluster.pk) or Pin.objects.get().stopped or spec("team-a")["max"] == {"cpu": "20"})
        assert bool(Pin.objects.get().stopped) == (attempt == MOST_RESTORES)

    assert spec("team-a")["max"] == {"cpu": "9"}
    assert "stopped_pins" in {finding["code"] for finding in api.get(f"{API}/findings/").json()["results"]}
    assert pin(api).json()["stopped"] == ""


def test_what_cannot_be_pinned(stack, kube, api):
    tracked = {"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "quotas"}}}
    kube.patch("ElasticQuota", "team-b", tracked, "default")
    stack.settle()

    assert "Argo CD" in pin(api, "team-b").json()["detail"]
    assert pin(api, "nothing").status_code == pin(api, kind="node").status_code == 400
    assert pin(people.rest(people.user("dept-lead", "editor", quota="dept"))).status_code == 403
    assert pin(people.rest(people.user("viewer", "viewer"))).status_code == 403
    assert not Pin.objects.exists()


def test_pinning_in_the_browser(visit, admin):
    page = visit(admin)
    page.goto(f"{PAGES}/quotas/team-a/")

    page.get_by_role("button", name="Pin", exact=True).click()
    expect(page.get_by_role("row").filter(has_text="team-a")).to_contain_text("Active")
    assert_accessible(page)
    page.get_by_role("button", name="Unpin").click()

    expect(page.get_by_text("Nothing is pinned")).to_be_visible()
    assert list(AuditEntry.objects.filter(actor="admin").order_by("pk").values_list("action", flat=True))[-2:] == [
        "quota.pin",
        "quota.unpin",
    ]
