"""koord-manager's webhooks and koord-scheduler each go by their own flags and their own configuration."""

import json

import pytest

from koordui.cluster.models import Cluster
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from noderesources.snapshot import scheduler_profiles
from tests import installations
from tests.builders import node, pod, quota
from tests.people import API


@pytest.mark.parametrize("program", ["manager", "scheduler"])
def test_the_webhook_finds_a_pods_quota_by_the_managers_gate(mirror, api, program):
    for name in ("manager", "scheduler"):
        mirror.create(getattr(installations, name)(f"--feature-gates=DisableDefaultQuota={name == program}"))
    mirror.create(node("n1", allocatable=10))
    mirror.create(quota("default", is_parent=True, min=1, max=5))
    mirror.settle()
    answer = api.post(f"{API}/admission/", {"pod": pod("new", requests=1)}).json()
    assert ("is a parent quota" in json.dumps(answer)) == (program == "scheduler")


def test_the_start_engine_keeps_the_profiles_that_the_scheduler_started_with(mirror):
    name, home = "koord-scheduler-config", KOORDINATOR_NAMESPACE

    def profiles():
        mirror.settle()
        return list(scheduler_profiles(Cluster.objects.get()))

    def text(profile):
        return {name: json.dumps({"profiles": [{"schedulerName": profile}]})}

    mirror.create(manifest("ConfigMap", name, home, data=text("first")))
    mirror.create(installations.scheduler_pod("a") | {"status": installations.running_since(60)})
    assert profiles() == ["first"]
    mirror.patch("ConfigMap", name, {"data": text("second")}, home)
    assert profiles() == ["first"]
    mirror.patch_status("Pod", "a", installations.running_since(-2), home)
    assert profiles() == ["second"]
