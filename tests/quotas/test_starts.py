"""Whether workloads start, as the running product stores it, serves it and hides it."""

import json
import random
import re
import time
from datetime import UTC, datetime

import pytest
from django.db.models import F
from msgspec.structs import replace

from koordui.cluster import tasks, workqueue
from koordui.cluster.models import Cluster, ReconcilerStatus, WatchStatus, WorkItem
from koordui.cluster.watches import NODES, PODS
from koordui.core.configmaps import SCHEDULER_CONFIG
from koordui.core.nodes import RESERVATION
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from noderesources import snapshot as node_snapshot
from noderesources.engine.scheduling.diagnosis import NodeDiagnosis
from noderesources.engine.scheduling.simulation import NodeSimulation
from noderesources.engine.scheduling.snapshot import snapshot_from
from noderesources.models import Node
from noderesources.watches import DEVICES, METRICS, NODE_LOADS
from quotas import findings, redact
from quotas.engine.demand import is_pending
from quotas.engine.gangs import POD_GROUP_LABEL
from quotas.engine.start.results import BLOCKER_CODES, Blocker, Start
from quotas.engine.start.scheduler import start_of, start_pending
from quotas.engine.workloads import group_pods
from quotas.models import PendingWorkload
from quotas.reconcile import starts
from quotas.snapshot import Snapshot, pending_pods
from quotas.templatetags.start_tags import other_blockers
from quotas.watches import STARTS
from tests import builders, people
from tests.builders import node, quota
from tests.people import API
from tests.quotas.scene import say_unschedulable
from tests.stack import eventually

TAINT = {"key": "dedicated", "value": "secret-team", "effect": "NoSchedule"}


def pod(name, spec=None, **options):
    return builders.pod(name, spec={"schedulerName": "koord-scheduler"} | (spec or {}), **options)


def machine(name, cpu, **options):
    return node(name, allocatable={"cpu": cpu, "memory": "64Gi", "pods": 110}, **options)


def job(count, cpu, quota_name="team", **spec):
    template = pod("", spec | {"restartPolicy": "Never"}, requests=cpu, quota=quota_name)
    return builders.job("planned", count, template, namespace="default")


def report_usage(mirror, name, cpu):
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    status = {"updateTime": now, "nodeMetric": {"nodeUsage": {"resources": {"cpu": str(cpu), "memory": "1Gi"}}}}
    mirror.ensure(manifest("NodeMetric", name))
    mirror.patch_status("NodeMetric", name, status)


def create(mirror, *manifests):
    for item in manifests:
        mirror.create(item)
    mirror.settle()


def stored():
    return {row.name: (row.cause, row.starting) for row in PendingWorkload.objects.all()}


def admission(client, workload, **body):
    return client.post(f"{API}/admission/", {"pod": workload, **body})


@pytest.fixture
def passes(monkeypatch):
    """The names of the workloads, for each time that the reconciler runs the engine."""
    made = []

    def recorded(inputs, workloads):
        made.append([workload.name for workload in workloads])
        return start_pending(inputs, workloads)

    monkeypatch.setattr(starts, "start_pending", recorded)
    return made


@pytest.fixture
def team(mirror):
    create(mirror, machine("n1", 10), machine("n2", 10), quota("team", min=1, max=20))


# The stored rows


def test_a_row_follows_nodes_pods_and_quotas(mirror, team):
    busy = (pod(f"busy-{name}", requests=4, quota="team", node=name) for name in ("n1", "n2"))
    create(mirror, *busy, pod("big", requests=7, quota="team"))
    assert stored() == {"Pod/big": ("resources", 0)}

    def after(change, *arguments):
        change(*arguments)
        mirror.settle()
        return stored()["Pod/big"]

    assert after(mirror.delete, "Pod", "busy-n1", "default") == ("", 1)
    assert after(mirror.patch, "ElasticQuota", "team", {"spec": {"max": {"cpu": "8"}}}, "default") == ("quota", 0)
    assert after(mirror.patch, "ElasticQuota", "team", {"spec": {"max": {"cpu": "20"}}}, "default") == ("", 1)
    assert after(mirror.patch, "Node", "n1", {"spec": {"taints": [TAINT]}}) == ("resources", 0)
    assert after(mirror.patch, "Node", "n2", {"spec": {"unschedulable": True}}) == ("taint", 0)


def test_a_row_follows_its_pod_group(mirror, team):
    create(mirror, *(pod(f"w{index}", requests=1, quota="team", labels={POD_GROUP_LABEL: "g"}) for index in range(2)))
    assert stored() == {"Gang/g": ("gang", 0)}
    create(mirror, manifest("PodGroup", "g", "default", spec={"minMember": 2}))
    assert stored() == {"Gang/g": ("", 2)}


def test_a_row_follows_reservations(mirror, team):
    create(mirror, pod("big", requests=7, quota="team"))
    for name in ("n1", "n2"):
        template = {"spec": pod("", requests=5)["spec"]}
        spec = {"template": template, "owners": [{"labelSelector": {"matchLabels": {"app": "other"}}}], "ttl": "0s"}
        status = {"phase": "Available", "nodeName": name, "allocatable": {"cpu": "5"}}
        create(mirror, manifest("Reservation", name, spec=spec, status=status))
    assert stored() == {"Pod/big": ("reserved", 0)}


def test_a_row_follows_the_labels_of_running_pods_and_of_namespaces(mirror, team):
    term = {
        "labelSelector": {"matchLabels": {"app": "db"}},
        "namespaceSelector": {"matchLabels": {"tier": "data"}},
        "topologyKey": "zone",
    }
    affinity = {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    create(
        mirror,
        machine("n3", 10, labels={"zone": "a"}),
        manifest("Namespace", "data"),
        pod("db", namespace="data", node="n3", requests=1, labels={"app": "db"}),
        pod("web", affinity, requests=1, quota="team"),
    )
    assert stored() == {"Pod/web": ("pod_affinity", 0)}
    mirror.patch("Namespace", "data", {"metadata": {"labels": {"tier": "data"}}})
    mirror.settle()
    assert stored() == {"Pod/web": ("", 1)}
    mirror.patch("Pod", "db", {"metadata": {"labels": {"app": "cache"}}}, "data")
    mirror.settle()
    assert stored() == {"Pod/web": ("pod_affinity", 0)}


def test_a_row_follows_metrics_and_the_schedulers_thresholds(mirror, cluster):
    create(mirror, machine("n1", 10), pod("small", requests="100m"))
    report_usage(mirror, "n1", 9)
    mirror.settle()
    assert stored() == {"Pod/small": ("load", 0)}
    report_usage(mirror, "n1", 3)
    mirror.settle()
    assert stored() == {"Pod/small": ("", 1)}

    plugin = "LoadAwareScheduling"
    profile = {
        "schedulerName": "koord-scheduler",
        "plugins": {"filter": {"enabled": [{"name": plugin}]}},
        "pluginConfig": [{"name": plugin, "args": {"usageThresholds": {"cpu": 20}}}],
    }
    data = {SCHEDULER_CONFIG: json.dumps({"profiles": [profile]})}
    create(mirror, manifest("ConfigMap", SCHEDULER_CONFIG, KOORDINATOR_NAMESPACE, data=data))
    assert stored() == {"Pod/small": ("load", 0)}


def random_manifest(dice):
    number = dice.randrange
    if (kind := dice.choice(["node", "quota", "group", "pod", "pod", "pod"])) == "node":
        return machine(f"n{number(3)}", number(4, 12)) | {"spec": {"taints": dice.choice([[], [], [TAINT]])}}
    if kind == "quota":
        return quota(f"q{number(2)}", min=number(4), max=number(4, 20))
    if kind == "group":
        return manifest("PodGroup", "g", "default", spec={"minMember": number(1, 4)})
    return pod(
        f"p{number(12)}",
        requests=number(1, 6),
        quota=f"q{number(2)}",
        node=dice.choice([None, None, "n0", "n1"]),
        priority=number(3),
        labels=dice.choice([{}, {}, {POD_GROUP_LABEL: "g"}]),
    )


def test_stored_starts_equal_a_fresh_computation_after_random_churn(mirror, cluster):
    dice, present, causes = random.Random(3), set(), set()
    for _ in range(25):
        for item in (random_manifest(dice) for _ in range(3)):
            key = item["kind"], item["metadata"]["name"], item["metadata"].get("namespace", "")
            if key in present:
                mirror.delete(*key)
            present.discard(key)
            if dice.random() < 0.85:
                mirror.create(item)
                present.add(key)
        mirror.settle()
        inputs, pods = Snapshot(cluster).start_inputs, list(PODS.records(cluster).values())
        nodes = sorted(NODES.records(cluster).values(), key=lambda record: record.name)
        devices, metrics = DEVICES.records(cluster), METRICS.records(cluster)
        fresh = snapshot_from(nodes, pods, devices, metrics, [], {}, inputs.nodes.profiles, cluster.config, inputs.now)
        expected = start_pending(replace(inputs, nodes=fresh), group_pods(filter(is_pending, pods)))
        assert {(row.quota_label, row.name): row.start for row in PendingWorkload.objects.all()} == {
            (workload.pods[0].quota_label, workload.name): start for workload, start in expected
        }
        causes |= {start.cause for _, start in expected}
    assert causes >= {"", "quota", "resources", "gang"}


# What it costs


def test_without_pending_pods_nothing_is_queued(mirror, cluster, team):
    mirror.create(pod("runs", requests=1, quota="team", node="n1"))
    report_usage(mirror, "n1", 1)
    for name in ("nodes", "quotas"):
        assert workqueue.reconcile(cluster.pk, name)
    assert not WorkItem.objects.exists()


def test_metrics_are_ignored_while_no_pod_depends_on_them(mirror, cluster, team, passes):
    create(mirror, pod("huge", requests=11, quota="team"))
    report_usage(mirror, "n1", 9)
    mirror.settle()
    assert len(passes) == 1


def test_metrics_cause_a_whole_pass_only_if_they_change_an_outcome(mirror, team, passes):
    create(mirror, pod("huge", requests=11), pod("small", requests=1))
    for name in ("n1", "n2"):
        report_usage(mirror, name, 9)
        mirror.settle()
    everything = ["Pod/huge", "Pod/small"]
    assert passes == [everything, ["Pod/small"], ["Pod/small"], everything]


def test_only_rows_that_differ_are_written(mirror, team):
    create(mirror, pod("gated", {"schedulingGates": [{"name": "a"}]}, requests=1), pod("fits", requests=6))
    PendingWorkload.objects.update(starting=99)
    create(mirror, *(pod(f"busy-{name}", requests=5, node=name) for name in ("n1", "n2")))
    assert stored() == {"Pod/gated": ("gated", 99), "Pod/fits": ("resources", 0)}


def test_a_quota_write_does_not_wait_for_starts_and_the_workload_shows_it_at_once(mirror, cluster, api, passes):
    create(mirror, machine("n1", 10), quota("team", max=1), pod("big", requests=7, quota="team"))
    mirror.patch("ElasticQuota", "team", {"spec": {"max": {"cpu": "9"}}}, "default")
    assert workqueue.catch_up(cluster, "quotas", 0)
    assert len(passes) == 1
    assert api.get(f"{API}/pending/{PendingWorkload.objects.get().pk}/").json()["start"]["pods"] == 1
    assert workqueue.reconcilers_with_work(cluster) == [STARTS]


def test_after_a_costly_pass_churn_waits_but_a_new_quota_result_does_not(mirror, cluster, team, monkeypatch):
    def can_wait(ended_ago):
        monkeypatch.setitem(workqueue._last_runs, (cluster.pk, STARTS), (time.monotonic() - ended_ago, 1000.0))
        for name in ("nodes", "quotas"):
            assert workqueue.reconcile(cluster.pk, name)
        assert workqueue.reconcilers_with_work(cluster) == [STARTS]
        return workqueue.can_wait(cluster.pk, STARTS)

    create(mirror, pod("fits", requests=2, quota="team"))
    mirror.create(pod("runs", requests=1, quota="team", node="n1"))
    report_usage(mirror, "n2", 1)
    assert can_wait(ended_ago=-3600)
    assert not can_wait(ended_ago=workqueue.LONGEST_PAUSE_SECONDS)
    mirror.patch("ElasticQuota", "team", {"spec": {"max": {"cpu": "2"}}}, "default")
    assert not can_wait(ended_ago=-3600)


def test_only_changed_nodes_are_decoded_again(mirror, cluster, team, monkeypatch):
    monkeypatch.setattr(node_snapshot, "_CLOCK_STEP_SECONDS", 10**12)
    first = Snapshot(cluster).start_inputs.nodes
    assert Snapshot(cluster).start_inputs.nodes is first
    create(mirror, pod("runs", requests=1, node="n2"))
    second = Snapshot(cluster).start_inputs.nodes
    assert second.infos["n1"] is first.infos["n1"]
    assert second.infos["n2"] != first.infos["n2"]


def test_a_changed_pod_renews_neither_the_quota_tree_nor_the_index_of_nodes(mirror, cluster, team):
    first = Snapshot(cluster).start_inputs
    create(mirror, pod("runs", requests=1, quota="team", node="n2"))
    second = Snapshot(cluster).start_inputs
    assert second.quotas.statuses["team"].used != first.quotas.statuses["team"].used
    assert second.quotas.tree is first.quotas.tree
    assert second.nodes.index is first.nodes.index


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ({"metadata": {"labels": {"disk": "hdd"}}}, "selector"),
        ({"spec": {"taints": [TAINT]}}, "taint"),
        ({"spec": {"unschedulable": True}}, "cordoned"),
        ({"metadata": {"annotations": {RESERVATION: '{"resources": {"cpu": "9"}}'}}}, "resources"),
    ],
)
def test_an_answer_follows_a_node_that_it_has_already_read(mirror, api, patch, cause):
    def blockers():
        return [blocker["code"] for blocker in admission(api, planned).json()["start"]["blockers"]]

    planned = job(1, 2, None, nodeSelector={"disk": "ssd"})
    create(mirror, machine("n1", 10, labels={"disk": "ssd"}))
    assert blockers() == []
    mirror.patch("Node", "n1", patch)
    mirror.settle()
    assert blockers() == [cause]


def test_an_answer_does_not_explain_the_workloads_ahead_of_it(mirror, cluster, team, monkeypatch):
    create(mirror, *(pod(f"large-{index}", requests=99) for index in range(3)))
    inputs, workloads = Snapshot(cluster).start_inputs, group_pods(pending_pods(cluster))
    expected, diagnosed, diagnose = start_pending(inputs, workloads)[1][1], [], NodeSimulation.diagnose
    monkeypatch.setattr(NodeSimulation, "diagnose", lambda *given: diagnosed.append(given[1].name) or diagnose(*given))
    assert start_of(inputs, workloads[1], workloads) == expected
    assert diagnosed == ["large-1"]


def test_a_changed_node_starts_the_pass_without_waiting_for_a_tick(mirror, cluster, team, monkeypatch):
    create(mirror, pod("large", requests=99))
    woken = []
    monkeypatch.setattr(tasks, "wake", lambda task, *ids: woken.append(ids))
    mirror.patch("Node", "n1", {"metadata": {"labels": {"disk": "ssd"}}})
    assert workqueue.reconcile(cluster.pk, "nodes")
    assert woken == [(cluster.pk, STARTS)]


def test_a_workload_that_breaks_the_engine_leaves_the_others_their_answers(mirror, team, monkeypatch):
    def fragile(inputs, workload):
        assert workload.name != "Pod/odd"
        return start_pending(inputs, [workload])[0][1]

    monkeypatch.setattr(starts, "start_pending", lambda inputs, workloads: [fragile(inputs, w) for w in workloads])
    monkeypatch.setattr(starts, "start_of", fragile)
    create(mirror, pod("odd", requests=1), pod("plain", requests=1))
    rows = {row.name: row.start for row in PendingWorkload.objects.all()}
    assert rows["Pod/plain"].pods == 1
    assert rows["Pod/odd"].summary.startswith("koordui cannot tell")


# After an upgrade


def test_after_an_upgrade_nothing_is_claimed_until_the_cluster_is_read_again(mirror, cluster, team, api):
    mirror.patch("Node", "n1", {"spec": {"taints": [TAINT]}})
    mirror.patch("Node", "n2", {"spec": {"taints": [TAINT]}})
    create(mirror, pod("tolerant", {"tolerations": [{"operator": "Exists"}]}, requests=1))
    old_record = json.loads(PODS.rows(cluster).get().record)
    del old_record["tolerations"]
    PODS.rows(cluster).update(record=json.dumps(old_record))
    Node.objects.update(info="", info_digest="", digest="old")
    PendingWorkload.objects.update(start=None, starting=0)
    ReconcilerStatus.objects.filter(reconciler=STARTS).delete()
    Cluster.objects.update(listed=False, synced=False)

    workqueue.enqueue(cluster, NODE_LOADS)
    mirror.settle()
    assert api.get(f"{API}/pending/").json()["results"] == []
    assert admission(api, job(1, 1)).json()["errors"][0]["code"] == "not_synced"

    # The watcher lists the pod again, unchanged.
    mirror.patch("Pod", "tolerant", {}, "default")
    cluster.update(listed=True)
    workqueue.enqueue(cluster, workqueue.EVERYTHING)
    assert workqueue.reconcile(cluster.pk, STARTS)
    assert [row["start"]["pods"] for row in api.get(f"{API}/pending/").json()["results"]] == [1]
    assert admission(api, job(1, 1)).json()["start"]["blockers"][0]["code"] == "taint"


def test_a_forbidden_kind_is_unchecked_and_an_absent_one_is_empty(mirror, team, api):
    new = WatchStatus.objects.filter(
        resource__in=["podgroups", "reservations", "colocation-profiles", "priorityclasses"]
    )
    assert new.update(state=WatchStatus.State.ABSENT) == 4
    assert admission(api, job(1, 1)).json()["start"]["unchecked"] == []
    assert admission(api, job(1, 1, priorityClassName="unknown")).json()["start"]["refused"]

    new.update(state=WatchStatus.State.FORBIDDEN)
    start = admission(api, job(1, 1, priorityClassName="unknown")).json()["start"]
    assert {"Reservations", "ClusterColocationProfiles"} <= set(start["unchecked"])
    assert (start["pods"], start["refused"]) == (1, False)


# REST, findings and metrics


@pytest.fixture
def backlog(mirror, team):
    create(
        mirror,
        quota("tight", max=1),
        *(pod(f"part-{index}", requests=6, owner="Job/part") for index in range(3)),
        pod("gated", {"schedulingGates": [{"name": "a"}]}, requests=1),
        pod("over", requests=2, quota="tight"),
        pod("fits", requests=1),
        pod("runs", requests=1, node="n1"),
    )


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("cause=resources", ["Job/part"]),
        ("cause=none", ["Pod/fits"]),
        ("starts=true", ["Job/part", "Pod/fits"]),
        ("starts=false", ["Pod/gated", "Pod/over"]),
        ("verdict=quota", ["Pod/over"]),
    ],
)
def test_the_list_is_filtered(backlog, api, query, names):
    assert [row["name"] for row in api.get(f"{API}/pending/?{query}").json()["results"]] == names


def test_the_list_the_detail_and_the_pods_give_one_answer(backlog, api):
    pods = api.get(f"{API}/pods/").json()["results"]
    for row in api.get(f"{API}/pending/").json()["results"]:
        detail = api.get(f"{API}/pending/{row['id']}/").json()
        assert detail["start"] == row["start"]
        assert [found["start"] for found in pods if found["workload"] == row["name"]] == [row["start"]] * row["count"]
    assert [found["name"] for found in pods if found["start"] is None] == ["runs"]


def test_a_planned_workload_gets_what_the_pending_ones_leave(mirror, team, api):
    assert admission(api, job(3, 6)).json()["start"]["pods"] == 2
    create(mirror, pod("first", requests=6))
    answer = admission(api, job(1, 6), replicas=2).json()
    assert (answer["count"], answer["start"]["pods"]) == (2, 1)
    assert (answer["start"]["blockers"][0]["code"], answer["start"]["blockers"][0]["nodes"]) == ("resources", 2)


def test_a_colocation_profile_rewrites_a_planned_workload(mirror, team, api):
    spec = {"qosClass": "BE", "priorityClassName": "koord-batch"}
    create(mirror, manifest("ClusterColocationProfile", "batch", spec=spec))
    start = admission(api, job(1, 1)).json()["start"]
    assert (start["pods"], "batch" in start["blockers"][0]["message"]) == (0, True)


def test_waiting_pods_are_findings_and_a_metric(backlog, api):
    found = {finding["code"]: finding for finding in api.get(f"{API}/findings/").json()["results"]}
    waiting = {code: finding["count"] for code, finding in found.items() if code.startswith("waiting_on_")}
    assert waiting == {"waiting_on_quota": 1, "waiting_on_resources": 1, "waiting_on_gated": 1}
    assert found["waiting_on_resources"]["url"].endswith("/pending/?cause=resources")
    assert found["waiting_on_gated"]["severity"] != found["waiting_on_quota"]["severity"]
    series = re.findall(r'koordui_waiting_pods\{cluster="test",cause="(\w+)"\} (\d+)', api.get("/metrics").text)
    assert dict(series) == dict.fromkeys(BLOCKER_CODES, "0") | dict.fromkeys(("quota", "resources", "gated"), "1")


def test_pods_that_pass_every_check_are_a_finding_only_if_they_do_not_start(mirror, team, api):
    def unexplained():
        found = api.get(f"{API}/findings/").json()["results"]
        return sum(finding["count"] for finding in found if finding["code"] == "waiting_unexplained")

    claim = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    create(mirror, pod("plain", requests=1), pod("claims", claim, requests=1))
    assert unexplained() == 0
    for name in ("plain", "claims"):
        say_unschedulable(mirror, name, "0/2 nodes are available.")
    mirror.settle()
    assert unexplained() == 1
    PendingWorkload.objects.update(unblocked_since=F("unblocked_since") - 600)
    assert unexplained() == 2

    for cordoned in (True, False):
        for name in ("n1", "n2"):
            mirror.patch("Node", name, {"spec": {"unschedulable": cordoned}})
        mirror.settle()
    assert unexplained() == 1


def test_an_old_pod_that_cannot_be_checked_is_a_finding_even_if_no_scheduler_has_tried_it(mirror, team, api):
    claim = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    create(mirror, pod("plain", requests=1), pod("claims", claim, requests=1))
    PendingWorkload.objects.update(since=F("since") - 3600)
    found = api.get(f"{API}/findings/").json()["results"]
    assert [finding["count"] for finding in found if finding["code"] == "waiting_unexplained"] == [1]


def test_a_subtree_user_is_told_that_a_pod_can_never_fit():
    full = Start(1, 0, [Blocker("resources", "", 2, ("cpu",))], diagnosis=NodeDiagnosis(2, never_fits=True))
    assert "can never fit" in redact.start(full, set(), set()).summary
    assert "never" not in redact.start(replace(full, diagnosis=NodeDiagnosis(2)), set(), set()).summary


def test_a_subtree_user_is_shown_only_the_filter_that_leaves_no_node():
    blockers = [Blocker("quota", "It is full."), Blocker("taint", "", 4), Blocker("selector", "", 36)]
    [shown] = other_blockers(redact.start(Start(1, 0, blockers), set(), set()))
    assert shown.message.startswith("The nodes that the pod could otherwise use have a taint")


def test_a_subtree_counts_only_its_own_waiting_pods(backlog):
    client = people.rest(people.user("lead", "viewer", quota="tight"))
    assert re.findall(r'koordui_waiting_pods.*cause="(\w+)"\} [^0]', client.get("/metrics").text) == ["quota"]
    assert [finding["code"] for finding in client.get(f"{API}/findings/").json()["results"]] == ["waiting_on_quota"]


# A role on a subtree


@pytest.mark.parametrize("code", BLOCKER_CODES)
def test_every_cause_has_a_finding_and_a_sentence_for_a_subtree(code):
    full = Start(1, 0, [Blocker(code, "secret", 7, ("cpu",), ("secret",))])
    [blocker] = redact.start(full, {"team"}, set()).blockers
    assert (blocker.code, blocker.nodes, blocker.mentions, "secret" in blocker.message) == (code, 0, (), False)
    assert code in findings._BY_CAUSE


@pytest.fixture
def lead(mirror):
    create(mirror, machine("secret-1", 37), quota("team", min=1, max=200), quota("secret-quota", max=200))
    return people.rest(people.user("lead", "viewer", quota="team"))


def test_pods_that_can_never_fit_are_a_finding_that_links_to_them(mirror, lead, api):
    def finding(client):
        found = client.get(f"{API}/findings/").json()["results"]
        return next((one for one in found if one["code"] == "pods_never_fit"), None)

    create(mirror, pod("runs", requests=30, node="secret-1"), pod("waits", requests=30, quota="team"))
    create(mirror, *(pod(f"theirs-{n}", requests=50, quota="secret-quota", owner="Job/secret") for n in range(2)))
    assert (finding(api)["count"], finding(lead)) == (2, None)
    create(mirror, pod("large", requests=38, quota="team", owner="Job/mixed"))
    create(mirror, pod("small", requests=30, quota="team", owner="Job/mixed"))
    assert (finding(api)["count"], finding(lead)["count"]) == (3, 1)
    assert "still counts in its quota's request" in finding(lead)["detail"]
    assert "secret" not in json.dumps(finding(lead))
    assert finding(lead)["url"].endswith("/pending/?never_fits=true")
    assert [row["name"] for row in lead.get(f"{API}/pending/?never_fits=true").json()["results"]] == ["Job/mixed"]
    page = people.session(people.user("reader", "viewer", quota="team")).get(finding(lead)["url"]).text
    assert ("Can never fit" in page, "mixed" in page, "Pod/" in page) == (True, True, False)
    create(mirror, machine("larger", 64))
    assert finding(api) is None


def test_a_subtree_cannot_probe_for_nodes_with_a_node_name(lead, api):
    def answer(client, name):
        return admission(client, job(1, 50, nodeName=name)).text.replace(name, "the-node")

    assert answer(lead, "secret-1") == answer(lead, "secret-2")
    assert "may start" in answer(lead, "secret-1")
    assert "has 37 cores free" in answer(api, "secret-1")
    assert "no such node" in answer(api, "secret-2")


@pytest.mark.parametrize("requested", [0, 20])
def test_a_pod_that_is_above_the_load_threshold_by_itself_is_not_told_to_wait(mirror, lead, api, requested):
    report_usage(mirror, "secret-1", 20)
    create(mirror, pod("runs", requests=1, node="secret-1"))
    assert [advice["code"] for advice in admission(lead, job(1, 20)).json()["advice"]] == ["no_room"]
    create(mirror, pod("fills", requests=requested, node="secret-1"))
    full, own = (admission(client, job(1, 34)).json() for client in (api, lead))
    assert "own estimated cpu usage would be 78%, and the threshold is 65%" in full["start"]["summary"]
    assert "can never pass" in own["start"]["summary"]
    assert "78%" not in json.dumps(own)
    assert [advice["code"] for advice in own["advice"]] == ["never_fits"]
    assert "higher usage thresholds" in own["advice"][0]["message"]
    if not requested:
        assert (full["advice"][0]["code"], full["advice"][0]["starts"]) == ("request_less", 1)


def everything_shown(client, workload):
    rows = client.get(f"{API}/pending/").json()["results"]
    details = [client.get(f"{API}/pending/{row['id']}/").json() for row in rows]
    return [
        *rows,
        *details,
        *client.get(f"{API}/pods/?pending=true").json()["results"],
        admission(client, workload).json(),
    ]


def test_a_subtree_learns_the_cause_and_nothing_about_nodes(mirror, lead, api):
    mirror.patch("Node", "secret-1", {"spec": {"taints": [TAINT]}})
    create(mirror, pod("waits", requests=1, quota="team"))
    assert all("secret" in json.dumps(shown) for shown in everything_shown(api, job(1, 1)))
    for shown in everything_shown(lead, job(1, 1)):
        start = shown["start"]
        assert [(blocker["code"], blocker["nodes"]) for blocker in start["blockers"]] == [("taint", 0)]
        assert (start["funnel"], start["cards"], "secret" in json.dumps(shown)) == ([], {}, False)


def test_a_subtree_does_not_learn_how_large_nodes_are(mirror, lead, api):
    create(mirror, machine("secret-2", 37), machine("secret-3", 37), pod("waits", requests=50, quota="team"))
    assert all("37" in json.dumps(shown["start"]) for shown in everything_shown(api, job(1, 50)))
    for shown in everything_shown(lead, job(1, 50)):
        assert "cpu" in shown["start"]["summary"]
        assert not re.search("37|secret", json.dumps(shown | {"since": "", "id": ""}))


def test_a_subtree_learns_only_its_own_victims(mirror, lead, api):
    create(
        mirror,
        pod("secret-victim", requests=18, namespace="kube-system", node="secret-1", priority=1),
        pod("own-victim", requests=18, quota="team", node="secret-1", priority=1),
        pod("urgent", {"schedulerName": "default-scheduler"}, requests=30, quota="team", priority=9),
    )
    [row] = api.get(f"{API}/pending/").json()["results"]
    assert sorted(row["start"]["victims"]) == ["default/own-victim", "kube-system/secret-victim"]
    for shown in everything_shown(lead, job(1, 1))[:-1]:
        assert (shown["start"]["preempts"], shown["start"]["victims"]) == (True, ["default/own-victim"])
        assert "secret" not in json.dumps(shown)


def test_a_subtree_cannot_count_nodes_or_find_other_teams_workloads(mirror, lead, api):
    template = job(1, 1)["spec"]["template"]
    del template["spec"]["restartPolicy"]
    spec = {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
    daemons = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "d"}, "spec": spec}
    assert (admission(api, daemons).json()["start"]["count"], admission(lead, daemons).status_code) == (1, 403)

    create(mirror, pod("theirs", requests=1, quota="secret-quota", node="secret-1", owner="Job/planned"))
    notes = [[note["code"] for note in admission(client, job(1, 1)).json()["start"]["notes"]] for client in (api, lead)]
    assert notes == [["replaces_pods"], []]


@pytest.mark.parametrize("node_name", ["secret-1", None])
def test_a_subtree_does_not_learn_the_size_of_another_teams_gang(mirror, lead, api, node_name):
    member, policy = {POD_GROUP_LABEL: "g"}, {"gang.scheduling.koordinator.sh/match-policy": "waiting-and-running"}
    group = manifest("PodGroup", "g", "default", spec={"minMember": 71})
    group["metadata"]["annotations"] = policy
    create(mirror, group, pod("theirs", requests=1, quota="secret-quota", node=node_name, labels=member))
    joining = job(1, 1)
    joining["spec"]["template"]["metadata"]["labels"] |= member
    assert ["71" in admission(client, joining).content.decode() for client in (api, lead)] == [True, False]


# The real watcher and workers


def test_the_workers_keep_starts_current_by_themselves(stack, kube, api):
    def shown():
        rows = api.get(f"{API}/pending/").json()["results"]
        return [(row["start"]["pods"], [blocker["code"] for blocker in row["start"]["blockers"]]) for row in rows]

    for item in (
        machine("n1", 10),
        quota("team", max=1),
        pod("w", requests=2, quota="team", labels={POD_GROUP_LABEL: "g"}, priority_class="koord-prod"),
    ):
        kube.create(item)
    eventually(lambda: shown() == [(0, ["gang"])])
    kube.create(manifest("PodGroup", "g", "default", spec={"minMember": 1}))
    eventually(lambda: shown() == [(0, ["quota", "gang"])])
    assert api.patch(f"{API}/quotas/team/", {"max": {"cpu": 4}}).status_code == 200
    assert api.get(f"{API}/pending/{PendingWorkload.objects.get().pk}/").json()["start"]["pods"] == 1
    eventually(lambda: shown() == [(1, [])])
    kube.patch("Node", "n1", {"spec": {"unschedulable": True}})
    eventually(lambda: shown() == [(0, ["cordoned", "gang"])])


def test_a_nominated_pod_holds_its_room_against_a_planned_job(mirror, api):
    nominated = pod("waits", requests=6, quota="small")
    nominated["status"]["nominatedNodeName"] = "n1"
    for each in (machine("n1", 8), quota("small", max=1), quota("team", max=8), nominated):
        mirror.create(each)
    mirror.settle()
    start = api.post(f"{API}/admission/", {"pod": job(3, 2)}).json()["start"]
    assert (start["pods"], [note["code"] for note in start["notes"]]) == (1, ["nominated_pods"])
