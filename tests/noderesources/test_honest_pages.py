"""The pages say what the cluster has: broken policies are marked, and nothing is totalled that no Node offers."""

import html
import re

import pytest

from koordui.accounts.access import Access
from koordui.changes.models import Change
from koordui.cluster.models import Cluster, WatchStatus
from koordui.core.configmaps import SLO_CONFIG
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE
from noderesources.engine.names import NORMALIZATION_RATIO
from noderesources.findings import findings
from noderesources.models import NodePolicy
from tests import builders, people
from tests.noderesources.machines import BATCH_CPU, add_node, set_policy
from tests.people import API, PAGES
from tests.stack import eventually


@pytest.fixture
def read(admin):
    client = people.session(admin)
    return lambda path: " ".join(html.unescape(re.sub("<[^>]*>", " ", client.get(f"{PAGES}/{path}").text)).split())


@pytest.fixture
def faults(mirror, admin, cluster):
    def look():
        mirror.settle()
        found = findings(Access(admin), cluster)
        return [finding.code for finding in found if re.match("policy_(?!not_in_effect)", finding.code)]

    return look


def test_a_flawed_policy_has_a_finding_and_opens_marked(mirror, faults, read):
    rule = {"name": "big", "nodeSelector": {}}
    for kind, settings, code, words in (
        ("colocation", {"text": '{"enabled": true}'}, "policy_flawed", "Did you mean enable?"),
        ("colocation", {"nodeConfigs": [rule | {"midCPUThresholdPercent": 101}]}, "policy_flawed", "In rule 1 (big):"),
        (
            "amplification",
            {"enable": False, "nodeConfigs": [rule | {"resourceAmplificationRatio": {"cpu": 2}}]},
            "policy_no_effect",
            "The ratios of this rule do nothing",
        ),
    ):
        set_policy(mirror)
        set_policy(mirror, kind, **settings)
        assert faults() == [code]
        assert [path for path in ("", "policies/", f"policies/{kind}/") if words not in read(path)] == []


def test_a_deleted_config_map_is_a_finding_until_the_policy_is_saved(mirror, faults, read):
    set_policy(mirror)
    add_node(mirror, "a")
    assert faults() == []
    mirror.delete("ConfigMap", SLO_CONFIG, KOORDINATOR_NAMESPACE)
    assert faults() == ["policy_removed"]
    assert [path for path in ("policies/", "policies/colocation/") if "This policy was deleted" not in read(path)] == []
    set_policy(mirror, enable=False)
    assert faults() == []


def test_nodes_with_batch_tell_of_a_deletion_that_koordui_did_not_see(mirror, faults):
    add_node(mirror, "a")
    assert faults() == []
    add_node(mirror, "b", offers={BATCH_CPU: "5k"})
    assert faults() == ["policy_removed"]


def test_reverting_the_change_that_added_a_policy_is_no_deletion(stack, api, faults):
    assert api.put(f"{API}/node-policies/colocation/", {"enable": True}).status_code == 200
    assert faults() == []
    assert api.post(f"{API}/changes/{Change.objects.get().pk}/revert/?confirm=true").status_code in (200, 201)
    assert faults() == []
    assert NodePolicy.objects.get(kind="colocation").document is None


def test_batch_that_no_node_has_is_not_totalled(mirror, read):
    set_policy(mirror)
    add_node(mirror, "a", {"pool": "x"})
    mirror.create(builders.pod("job", node="a", requests={BATCH_CPU: "141k"}, priority=5500))
    mirror.settle()
    eventually(lambda: Cluster.objects.filter(manager=Cluster.KoordManager.ABSENT).exists())
    assert "141 cores requested, but no node offers any" in read("")
    assert "Batch memory" not in read("").partition("Latest changes")[0]
    assert "Nothing writes mid and batch to the Nodes" in read("nodes/")
    for query in ("", "?search=a", "?group=pool&resource=batch_cpu"):
        assert "– 0 cores 57 cores by policy 141 cores" in read(f"nodes/{query}")

    add_node(mirror, "b", offers={BATCH_CPU: "200k"})
    mirror.settle()
    assert "141 cores of 200 cores" in read("")


def test_use_that_is_not_measured_is_not_zero(mirror, read):
    add_node(mirror, "a", metric=False)
    mirror.settle()
    assert "% used" not in read("")
    assert "Usage is not measured" in read("")
    assert "CPU 100 cores 98 cores 0 cores –" in read("nodes/")

    add_node(mirror, "b")
    mirror.settle()
    assert [path for path in ("", "nodes/") if "Usage is measured on only 1 of 2 nodes" not in read(path)] == []


def test_a_policy_that_is_not_stored_is_not_said_to_be_out_of_effect(mirror, read):
    set_policy(mirror)
    add_node(mirror, "a")
    mirror.settle()
    assert re.findall(r"The (\S+) policy is not in effect", read("")) == ["colocation"]
    assert read("policies/").count("1 of 1 node matches") == 2
    mirror.patch("Node", "a", {"metadata": {"annotations": {NORMALIZATION_RATIO: "2.00"}}})
    set_policy(mirror, "cpu-normalization", enable=False)
    mirror.settle()
    assert sorted(re.findall(r"The (\S+) policy is not in effect", read(""))) == ["colocation", "cpu-normalization"]


def test_a_config_map_that_was_never_read_is_not_shown_as_the_defaults(mirror, admin, api):
    status = WatchStatus.objects.filter(resource=SLO_CONFIG)
    status.update(state="forbidden", listed=False, message="Grant this permission.")
    for path, code in (("", 200), ("colocation/", 409), ("colocation/history/", 409)):
        page = people.session(admin).get(f"{people.PAGES}/policies/{path}")
        assert (page.status_code, "Grant this permission." in page.text) == (code, True)
        assert "defaults apply" not in page.text
    operation = {"kind": "policy", "name": "colocation", "document": {}}
    refused = api.post(f"{people.API}/changes/?dry_run=true", {"operations": [operation]})
    assert (refused.status_code, refused.json()["errors"][0]["code"]) == (409, "not_synced")
