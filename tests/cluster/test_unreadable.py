import json

import pytest

from koordui.audit.models import AuditEntry
from koordui.cluster.models import Cluster
from koordui.sandbox.resources import definition
from tests import builders, people
from tests.people import API, PAGES
from tests.stack import eventually

UNREADABLE = "1e1.5"


@pytest.fixture
def lax_schema(kube):
    """The pattern that controller-gen gives a quantity lets through an exponent that Kubernetes cannot parse."""
    strict = definition("ElasticQuota")
    lax = json.loads(json.dumps(strict).replace("[eE][+-]?[0-9]+", "[eE][+-]?[0-9.]+"))
    kube.patch("CustomResourceDefinition", strict["metadata"]["name"], {"spec": lax["spec"]})
    yield
    kube.patch("CustomResourceDefinition", strict["metadata"]["name"], {"spec": strict["spec"]})


def set_max(kube, cpu):
    kube.patch("ElasticQuota", "big", {"spec": {"max": {"cpu": cpu}}}, "default")


def test_a_huge_quantity_is_an_edit_and_not_a_deletion(stack, kube, admin, api):
    kube.create(builders.node("n1", allocatable=10))
    kube.create(builders.quota("big", max=5))
    kube.create(builders.pod("web", requests=1, quota="big", node="n1"))
    stack.settle()
    for stored in ("1e99", "1e999999999"):
        set_max(kube, stored)
        stack.settle()
        quota = api.get(f"{API}/quotas/big/").json()
        assert (quota["max"], quota["used"]) == ({"cpu": stored}, {"cpu": "1"})
    pages = ["", "quotas/", "quotas/big/", "quotas/big/runtime/", "quotas/big/edit/", "quotas/big/history/"]
    assert {people.session(admin).get(f"{PAGES}/{page}").status_code for page in pages} == {200}
    assert api.get("/metrics").status_code == 200
    assert not AuditEntry.objects.filter(action="quota.delete").exists()
    assert api.patch(f"{API}/quotas/big/", {"max": {"cpu": "6"}}).status_code == 200


def test_an_unreadable_object_keeps_its_last_record_until_it_is_deleted(lax_schema, stack, kube, cluster, admin, api):
    def unreadable():
        return Cluster.objects.get(pk=cluster.pk).unreadable

    kube.create(builders.quota("big", max=5))
    stack.settle()
    set_max(kube, UNREADABLE)
    assert "ElasticQuota default/big cannot be read: '1e1.5'" in eventually(unreadable)[0]
    stack.stop("watcher")
    cluster.update(unreadable=[], synced=False)
    stack.start("watcher")
    eventually(lambda: unreadable() and Cluster.objects.get(pk=cluster.pk).synced, 60)

    assert api.get(f"{API}/quotas/big/").json()["max"] == {"cpu": "5"}
    assert not AuditEntry.objects.filter(action="quota.delete").exists()
    page = people.session(admin).get(f"{PAGES}/settings/").text
    assert "cannot read some objects" in page
    assert "default/big cannot be read" in page
    assert "cannot be read" in api.patch(f"{API}/quotas/big/", {"max": {"cpu": "6"}}).json()["detail"]

    kube.delete("ElasticQuota", "big", "default")
    eventually(lambda: AuditEntry.objects.filter(action="quota.delete").exists() and not unreadable())
