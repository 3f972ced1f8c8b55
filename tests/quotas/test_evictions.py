"""The record of evictions. The marks are those that the real programs leave; see tests/koordinator."""

import gzip
import io
import random
import re
import time
from datetime import timedelta

import pytest
from django.utils import timezone

from koordui.cluster.leases import lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.watches import PODS
from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from koordui.operating import backup
from koordui.sandbox.demo import evictions as scheduler
from koordui.sandbox.demo.nodes import timestamp
from quotas.engine.start.queue import shape_of
from quotas.evictions import retention
from quotas.evictions.models import Eviction
from quotas.evictions.recording import record_reclaim
from quotas.models import Quota
from tests.builders import pod, quota
from tests.people import API, PAGES, rest, session, user
from tests.quotas import scene

PREEMPTED = "PreemptionByScheduler"
EVICTED = "EvictionByEvictionAPI"


def marked(reason, message="", ago=0, status="True"):
    condition = {"type": "DisruptionTarget", "status": status, "reason": reason, "message": message}
    return {"status": {"conditions": [condition | {"lastTransitionTime": timestamp(time.time() - ago)}]}}


def deleted(ago=0):
    return {"metadata": {"deletionTimestamp": timestamp(time.time() - ago + 30), "deletionGracePeriodSeconds": 30}}


def phase(name):
    return {"status": {"phase": name}}


def evict(mirror, name, reason=EVICTED, message="", ago=0):
    for patch in (marked(reason, message, ago), deleted(ago)):
        mirror.patch("Pod", name, patch, "default")
    mirror.delete("Pod", name, "default")


def causes():
    return [(row.key.removeprefix("default/"), row.cause) for row in Eviction.objects.order_by("pk")]


@pytest.fixture(autouse=True)
def _scene(request):
    if "mirror" in request.fixturenames:
        scene.build(request.getfixturevalue("mirror"))


@pytest.mark.parametrize(
    ("patches", "cause"),
    [
        (lambda: [marked(PREEMPTED), deleted(), phase("Failed")], "preemption"),
        (lambda: [marked(EVICTED), deleted()], "eviction_api"),
        (lambda: [marked("DeletionByTaintManager"), deleted()], "node"),
        (lambda: [marked("TerminationByKubelet"), phase("Failed"), deleted()], "node"),
        (lambda: [marked("SomethingNew"), deleted()], "other"),
        (lambda: [deleted()], None),
        (lambda: [marked(PREEMPTED)], None),
        (lambda: [marked(PREEMPTED), phase("Succeeded"), deleted()], None),
        (lambda: [marked(PREEMPTED), marked("", status="False"), deleted()], None),
        (lambda: [marked(PREEMPTED, ago=600), deleted()], None),
        (lambda: [phase("Succeeded"), marked(EVICTED), deleted()], None),
        (lambda: [deleted(), marked(EVICTED)], None),
    ],
)
def test_a_pod_is_recorded_only_if_its_mark_is_why_it_ends(mirror, patches, cause):
    for patch in patches():
        mirror.patch("Pod", "serve", patch, "default")
    mirror.delete("Pod", "serve", "default")
    assert causes() == ([("serve", cause)] if cause else [])


def life(uid, name="web-0"):
    """The updates that the watcher queues for a pod that starts and is preempted."""
    manifest = pod(name, quota="speech", requests=1, node="n1")
    manifest["metadata"]["uid"] = uid
    updates = []
    for patch in ({}, marked(PREEMPTED), deleted(), phase("Failed")):
        manifest = manifest | {part: manifest[part] | fields for part, fields in patch.items()}
        updates.append((f"default/{name}", POD.read(manifest)))
    return [*updates, (f"default/{name}", None)]


@pytest.mark.parametrize("seed", range(12))
def test_each_eviction_is_recorded_once_however_the_events_are_batched_and_repeated(cluster, seed):
    rng, updates = random.Random(seed), [update for uid in "abc" for update in life(uid)]
    with lease("test") as held:
        while updates:
            size = rng.choice([1, 2, 3, 15])
            batch, updates = updates[:size], updates[size:]
            Mirror(cluster, PODS, held).store(batch, True)
            # A restarted watcher lists the pod as it is now.
            Mirror(cluster, PODS, held).store(batch[-1:], True)
    assert sorted(Eviction.objects.values_list("uid", "quota")) == [(uid, "speech") for uid in "abc"]


def test_a_list_finds_a_pod_that_is_still_terminating_unless_it_is_the_very_first(cluster):
    with lease("test") as held:
        Mirror(cluster, PODS, held).store([life("a", "first")[2]], False)
        Mirror(cluster, PODS, held).store([life("b", "later")[2]], True)
    assert causes() == [("later", "preemption")]


def test_ordinary_pod_events_cost_no_query_for_the_record(cluster, django_assert_num_queries):
    key, running = life("a")[0]
    with lease("test") as held:
        mirror = Mirror(cluster, PODS, held)
        mirror.store([(key, running)], True)
        with django_assert_num_queries(0):
            mirror.store([(key, running), (key, running)], True)


@pytest.mark.parametrize("watcher_first", [True, False])
def test_a_reclaim_is_recorded_once_whoever_is_first(mirror, cluster, watcher_first):
    victim = PODS.records(cluster)["default/books"]
    steps = [lambda: evict(mirror, "books"), lambda: record_reclaim(cluster, victim, 7, "vision")]
    for step in [*(steps if watcher_first else steps[::-1]), steps[1]]:
        step()
    row = Eviction.objects.get()
    assert (row.cause, row.change, row.held) == ("reclaim", 7, {"cpu": 11 * UNIT})
    assert (row.scope, row.for_scope) == ("/finance/ledger/", "/research/vision/")


def test_a_reclaim_does_not_claim_a_pod_that_was_already_preempted(mirror, cluster):
    victim = PODS.records(cluster)["default/books"]
    evict(mirror, "books", PREEMPTED)
    record_reclaim(cluster, victim, 7, "vision")
    assert causes() == [("books", "preemption")]


def test_old_rows_expire_and_a_noisy_quota_pushes_out_only_its_own(mirror, cluster):
    evict(mirror, "serve", PREEMPTED)
    row = Eviction.objects.get()
    for scope, days in [("/quiet/", 29), ("/quiet/", 31), *(("/noisy/", day) for day in range(10))]:
        row.pk, row.uid, row.key, row.scope = None, f"{scope}{days}", f"{scope}{days}", scope
        row.time = timezone.now() - timedelta(days=days)
        row.save()
    retention.expire(cluster, limit=5)
    assert [name for name, _ in causes()] == ["serve", "/quiet/29", "/noisy/0", "/noisy/1", "/noisy/2"]


@pytest.mark.parametrize("seed", range(30))
def test_the_fair_share_is_the_largest_that_fits(seed):
    rng = random.Random(seed)
    counts = [rng.randint(1, 40) for _ in range(rng.randint(1, 8))]
    limit = rng.randrange(sum(counts))
    share = retention.fair_share(counts, limit)
    assert sum(min(count, share) for count in counts) <= limit < sum(min(count, share + 1) for count in counts)


def test_pods_that_differ_only_in_their_uid_are_still_scheduled_as_one_set():
    first, second = (life(uid, uid)[0][1] for uid in "ab")
    assert shape_of(first) == shape_of(second)


def listed(client, query=""):
    answer = client.get(f"{API}/evictions/?{query}")
    assert answer.status_code == 200, answer.text
    return answer.json()["results"]


def names(client, query=""):
    return [row["name"] for row in listed(client, query)]


def for_pod(key):
    return f"koord-scheduler: preempting to accommodate higher priority pods, preemptor: {key}, triggerPod: {key}"


def test_a_row_says_what_the_pod_held_and_for_whom_it_made_room(mirror, api):
    requests = {"cpu": 2, "koordinator.sh/gpu": 50}
    mirror.create(pod("tune", quota="speech", requests=requests, node="n1", owner="Job/tune", priority=5))
    evict(mirror, "tune", PREEMPTED, for_pod("default/render"))
    [row] = listed(api)
    assert (row["workload"], row["node"], row["quota"], row["priority"]) == ("Job/tune", "n1", "speech", 5)
    assert (row["held"]["cpu"], row["gpus"]) == ("2", {"A100": 0.5})
    assert "for the pod default/render of the quota vision" in row["explanation"]


@pytest.mark.parametrize(
    ("change", "cause", "said"),
    [
        ({}, "probable_revocation", "over its runtime by 3 cores of cpu. Revoking was on"),
        ({}, "probable_revocation", "does not record who did it, and drains, deschedulers and koordlet"),
        ({"revoking": False}, "eviction_api", "because revoking was off"),
        ({"cordoned": True}, "eviction_api", "its node was cordoned"),
        ({"over_for": 30}, "eviction_api", "had not seen the overuse last"),
        ({"preemptible": False}, "eviction_api", "it was non-preemptible"),
        ({"requests": {"memory": "1Gi"}}, "eviction_api", "saw no overuse"),
        ({"quota": "speech"}, "eviction_api", "saw no overuse"),
        ({"ago": 100}, "eviction_api", "was not up to date"),
    ],
)
def test_a_revocation_is_inferred_only_if_nothing_speaks_against_it(mirror, cluster, api, change, cause, said):
    case = {"revoking": True, "cordoned": False, "over_for": 120, "ago": 0} | change
    victim = {"quota": "ledger", "requests": 11, "preemptible": True}
    if victim.keys() & change.keys():
        mirror.create(pod("victim", node="n1", **{name: case.get(name, value) for name, value in victim.items()}))
    cluster.update(overrides={"monitorAllQuotas": case["revoking"]})
    mirror.patch("Node", "n1", {"spec": {"unschedulable": case["cordoned"]}})
    mirror.settle()
    Quota.objects.filter(over=True).update(over_since=timezone.now() - timedelta(seconds=case["over_for"]))
    evict(mirror, "victim" if victim.keys() & change.keys() else "books", ago=case["ago"])
    [row] = listed(api)
    assert row["cause"] == cause
    assert said in row["explanation"]


def test_over_since_lasts_as_long_as_the_overuse(mirror):
    def since():
        mirror.settle()
        return Quota.objects.get(name="ledger").over_since

    began = since()
    mirror.create(pod("more", quota="ledger", requests=1, node="n1"))
    assert since() == began is not None
    mirror.delete("Pod", "books", "default")
    assert since() is None


def test_filters_and_search(mirror, api, admin):
    evict(mirror, "books", ago=20)
    evict(mirror, "serve", PREEMPTED, ago=10)
    evict(mirror, "train-0")
    assert names(api) == ["train-0", "serve", "books"]
    for query, found in {
        "ordering=time": ["books", "serve", "train-0"],
        "quota=vision": ["train-0", "serve"],
        "quota=research": [],
        "subtree=research&cause=preemption": ["serve"],
        "pod=serve": ["serve"],
        "pod=default/books": ["books"],
        "pod=erve": [],
        "namespace=default&node=n1": ["serve", "books"],
        "search=JOB/train": ["train-0"],
    }.items():
        assert names(api, query) == found, query
    assert api.get(f"{API}/evictions/?cause=boredom").status_code == 400
    assert "?pod=default%2Fbooks" in session(admin).get(f"{PAGES}/search/?q=book").text
    tab = session(admin).get(f"{PAGES}/quotas/research/evictions/").text
    assert "The scheduler preempted it" in tab
    assert "books" not in tab


def test_a_subtree_user_sees_only_their_own_and_no_hidden_name(mirror, cluster):
    mirror.create(pod("third", quota="vision", requests=1, node="n1"))
    record_reclaim(cluster, PODS.records(cluster)["default/third"], 7, "ledger")
    evict(mirror, "serve", PREEMPTED, for_pod("default/books"))
    evict(mirror, "pinned", PREEMPTED, for_pod("default/render"))
    evict(mirror, "train-0", PREEMPTED, for_pod("default/vanished"))
    evict(mirror, "train-1", "BooksNeedRoom", "The ledger is full.")
    evict(mirror, "books")
    lead = user("lead", "viewer", quota="research")
    rows = {row["name"]: (row["for_pod"], row["change"]) for row in listed(rest(lead))}
    assert rows == dict.fromkeys(["third", "serve", "train-0", "train-1"], (None, None)) | {
        "pinned": ("default/render", None)
    }
    for text in (str(listed(rest(lead))), session(lead).get(f"{PAGES}/evictions/").text):
        assert not re.search("books|ledger|vanished", text, re.IGNORECASE)
    assert names(rest(lead), "search=books") == names(rest(lead), "quota=ledger") == []


def test_a_quota_that_takes_over_a_name_does_not_get_its_evictions(mirror, api):
    evict(mirror, "books")
    mirror.delete("ElasticQuota", "ledger", "default")
    mirror.settle()
    assert names(api, "quota=ledger") == ["books"]
    mirror.create(quota("ledger", parent="research", max=scene.limits(8)))
    mirror.create(pod("notes", quota="ledger", requests=1, node="n1"))
    mirror.settle()
    evict(mirror, "notes")
    assert names(api, "quota=ledger") == names(rest(user("new", "viewer", quota="ledger"))) == ["notes"]
    assert names(rest(user("old", "viewer", quota="finance")), "quota=ledger") == ["books"]
    assert {row["name"]: row["quota_exists"] for row in listed(api)} == {"books": False, "notes": True}


def test_odd_text_in_a_pod_is_stored_and_shown_as_text(mirror, admin):
    gang = {"gang.scheduling.koordinator.sh/name": "<b>\0"}
    mirror.create(pod("odd", quota="speech", node="n1", annotations=gang))
    evict(mirror, "odd", "<i>", "\0" + "x" * 100_000)
    page = session(admin).get(f"{PAGES}/evictions/").text
    assert "Gang/&lt;b&gt;," in page
    assert "&lt;i&gt;: " in page
    assert len(page) < 50_000


def test_a_restarted_watcher_repeats_nothing_and_finds_what_still_terminates(stack, kube, mirror, api):
    def evict_slowly(name):
        scheduler.evict(kube, POD.read(kube.get("Pod", name, "default")))

    scene.preempt(kube, pod("brief", quota="speech", node="n1"), by="default/render")
    evict_slowly("serve")
    stack.settle()
    stack.stop("watcher")
    evict_slowly("books")
    scene.preempt(kube, pod("missed", quota="speech", node="n1"), by="default/render")
    stack.start("watcher")
    stack.settle()
    kube.delete("Pod", "serve", "default")
    stack.settle()
    assert causes() == [("brief", "preemption"), ("serve", "eviction_api"), ("books", "eviction_api")]
    assert listed(api, "pod=books")[0]["overuse"] is None
    backup.write(file := io.BytesIO())
    assert b'"default/brief"' in gzip.decompress(file.getvalue())
