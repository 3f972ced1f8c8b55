"""The record of evictions. The marks are those that the real programs leave; see tests/koordinator."""

import random
import time
from datetime import timedelta

import pytest
from django.utils import timezone

from koordui.cluster.leases import lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.watches import PODS
from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from koordui.sandbox.demo.nodes import timestamp
from quotas.evictions import retention
from quotas.evictions.models import Eviction
from quotas.evictions.recording import record_reclaim
from tests.builders import pod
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
