from datetime import timedelta

import pytest
from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Step
from koordui.core.kinds import ManagedFields, ManagedMetadata
from koordui.sandbox.client import Client
from tests.people import API
from tests.stack import eventually


def test_a_write_that_was_never_seen_does_not_hide_the_same_edit_made_later_with_kubectl(family, api, kubectl_edit):
    for cpu in (21, 20):
        assert api.patch(f"{API}/quotas/other/", {"max": {"cpu": cpu}}).status_code == 200
    # As if both had happened while the watcher was down, some minutes ago.
    Change.objects.update(progressed=timezone.now() - timedelta(minutes=2))
    Step.objects.update(awaiting_watch=True)
    eventually(lambda: not Step.objects.filter(awaiting_watch=True).exists())

    kubectl_edit("other", max={"cpu": "21"})

    entry = eventually(AuditEntry.objects.filter(action="quota.update", source="outside").first)
    assert entry.after["max"] == {"cpu": "21"}


def test_an_edit_that_only_removes_a_field_is_blamed_on_no_tool(family, stack):
    helm, kubectl = (Client(stack.plane.kubeconfig, manager) for manager in ("helm", "kubectl-edit"))

    def actor(client, **spec):
        client.patch("ElasticQuota", "other", {"spec": spec}, "default")
        stack.settle()
        return AuditEntry.objects.latest("pk").actor

    assert actor(helm, max={"memory": "1Gi", "nvidia.com/gpu": "1"}) == "helm"
    assert actor(kubectl, max={"memory": None}) == "(unknown tool)"
    # Now helm owns nothing, and the creator's older entry is the latest.
    assert actor(kubectl, max={"nvidia.com/gpu": None}) == "(unknown tool)"
    assert actor(kubectl, max={"cpu": "21"}) == "kubectl-edit"


@pytest.mark.parametrize(
    ("before", "after", "manager"),
    [
        ({"helm": 1}, {"helm": 1, "kubectl": 2}, "kubectl"),
        ({"helm": 1}, {"helm": 1, "kubectl": 1}, "kubectl"),
        ({"helm": 1}, {"helm": 1}, "helm"),
        ({"koordui": 1, "helm": 1}, {"koordui": 1, "helm": 1}, "helm"),
        ({"helm": 1, "kubectl": 1}, {"helm": 1, "kubectl": 1}, ""),
        ({"helm": 1}, {"helm": 2, "kubectl": 2}, ""),
        ({"helm": 1, "kubectl": 2}, {"helm": 1}, ""),
    ],
)
def test_a_manager_is_named_only_if_the_times_single_it_out(before, after, manager):
    def writer(seconds):
        entries = [ManagedFields(name, f"2026-01-01T00:00:0{second}Z") for name, second in seconds.items()]
        return ManagedMetadata(managed_fields=entries).last_writer(lambda fields: True)

    assert writer(after).since(writer(before)) == manager
