from datetime import timedelta

from django.utils import timezone

from koordui.audit.models import Entry
from koordui.changes.models import Change, Step
from tests.people import API
from tests.stack import eventually


def test_a_write_that_was_never_seen_does_not_hide_the_same_edit_made_later_with_kubectl(family, api, kubectl_edit):
    for cpu in (21, 20):
        assert api.patch(f"{API}/quotas/other/", {"max": {"cpu": cpu}}).status_code == 200
    # As if both had happened while the watcher was down, some minutes ago.
    Change.objects.update(progressed=timezone.now() - timedelta(minutes=2))
    Step.objects.update(awaited=True)
    eventually(lambda: not Step.objects.filter(awaited=True).exists())

    kubectl_edit("other", max={"cpu": "21"})

    entry = eventually(Entry.objects.filter(action="quota.update", source="outside").first)
    assert entry.after["max"] == {"cpu": "21"}
