"""A cluster and a history with one of everything, inside the subtree ``dept`` and outside it.

All that a role on ``dept`` does not reach has a name that begins with ``hush-``. The one exception is ``holding``,
which ``dept`` names as its parent.
"""

import contextlib
import re
import time
from datetime import timedelta

from django.contrib.auth.models import Group, User
from django.utils import timezone

from koordui.accounts.models import Grant
from koordui.changes.models import Change
from koordui.cluster.models import Cluster
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.notifications.models import Destination
from koordui.sandbox.resources import manifest
from koordui.usage import sampling
from koordui.usage.demand import history, readings
from koordui.usage.models import Sample
from noderesources.engine.names import GPU_MEMORY
from quotas.models import PendingWorkload
from tests import people
from tests.builders import node, pod, quota
from tests.changes.timing import later, repeat, window
from tests.people import API
from tests.quotas.changes.helpers import admit_only, change, delete, update
from tests.quotas.scene import preempt, say_unschedulable
from tests.stack import CLUSTER

TELL_TALE = re.compile(r"hush-[a-z]+|(?<![\w.-])(?<!\d:)(?:7,?919|6,?133|(?:35|43|80|90)(?:713m|\.71\d*))(?![\w-])")
"""The numbers are the cluster's cores, and the limits and use of hidden quotas, but not the seconds of a time."""
ROLES = ("viewer", "editor", "admin")
KOORD_SCHEDULER = {"schedulerName": "koord-scheduler"}
GPU, LICENCE, SEAT = "nvidia.com/gpu", "example.com/licence", "example.com/seat"


@contextlib.contextmanager
def world(stack):
    """Gives the ids of its objects, by name."""
    stack.reset()
    stack.stop("beat")
    cluster, elsewhere = Cluster.objects.get(name=CLUSTER), Cluster.objects.create(name="elsewhere")
    try:
        _objects(stack, stack.plane.client)
        ids = _people(elsewhere) | _changes(stack, stack.plane.client)
        ids["destination"] = _destinations()
        Sample.objects.all().delete()
        for ago in range(5, -1, -1):
            sampling.store(cluster, int(time.time() // 60) - ago, sampling.levels(cluster))
        hour, demand = int(time.time() // 3600), readings.current(cluster)
        history.backfill(cluster, ((hour - ago, demand) for ago in range(168, 0, -1)))
        waiting = PendingWorkload.objects.get(name="Job/train").pk
        stopped = dict(PendingWorkload.objects.filter(quota="ads").exclude(pk=waiting).values_list("pk", "start"))
        codes = {blocker.code for start in stopped.values() for blocker in start.blockers}
        assert codes >= {"taint", "devices", "resources", "gang"}
        assert any(start.victims for start in stopped.values())
        ids["stopped"] = list(stopped)
        ids["borrowed"] = stack.plane.client.get("Pod", "hush-borrowed", "default")["metadata"]["uid"]
        yield ids | {"waiting": waiting, "their_waiting": _their_waiting()}
    finally:
        elsewhere.delete()


def _destinations():
    """The mail server has no URL, so nothing can be sent anywhere."""
    Destination.objects.create(
        name="hush-mail", kind="smtp", address="hush-sender@example.com", domains=["example.com"]
    )
    for user in User.objects.all():
        Destination.objects.create(user=user, kind="email", address=f"{user}@example.com")
    return Destination.objects.create(name="hush-list", kind="email", address="hush-list@example.com").pk


def _their_waiting():
    return PendingWorkload.objects.get(quota="hush-sibling").pk


def _objects(stack, kube):
    for namespace in ("ads-prod", "hush-namespace"):
        kube.ensure(manifest("Namespace", namespace))
    theirs = {"namespace": "hush-namespace"}
    for item in (
        node("shared", allocatable=7000),
        node("hush-node", allocatable=919, labels={"pool": "hush-pool"}),
        quota("hush-vault", min={"cpu": 1}, max={"cpu": 6133, "example.com/hush-resource": 6133}, is_parent=True),
        quota("hush-top", min="90713m", max=100, is_parent=True),
        quota("holding", min="80713m", max=100, parent="hush-top", is_parent=True),
        quota("dept", min=40, max=90, parent="holding", is_parent=True),
        quota("ads", min=20, max=90, parent="dept", namespaces=["ads-prod"]),
        quota("search", min=5, max=50, parent="dept"),
        quota("hush-sibling", min="35713m", max=100, parent="holding", namespaces=["hush-namespace"]),
        quota("hush-origin", max=10, is_parent=True),
        quota("incomer", max=10, parent="hush-origin"),
        quota("hush-gone", max=10),
        quota("hush-orphan", max=10, parent="hush-missing"),
        pod("serve", requests=30, namespace="ads-prod", node="shared"),
        pod("train", requests=55, quota="ads", owner="Job/train", spec=KOORD_SCHEDULER),
        pod("hush-pod", requests="43713m", node="hush-node", **theirs),
        pod("hush-neighbour", requests=1, node="shared", **theirs),
        pod("hush-pending", requests=70, owner="Job/hush-job", spec=KOORD_SCHEDULER, **theirs),
        pod("hush-guest", requests=1, namespace="ads-prod", quota="hush-sibling", node="shared"),
        *_obstacles(),
        *_owed(),
    ):
        kube.create(item)
    say_unschedulable(kube, "train", "Insufficient quotas, quotaNameTopo: [hush-top holding dept ads], runtime: cpu:9")
    for name, team in {"evicted": "ads", "hush-evicted": "hush-sibling"}.items():
        preempt(kube, pod(name, requests=1, quota=team, node="shared"), by="hush-namespace/hush-pod")
    stack.settle()


def _obstacles():
    """A pod of ``ads`` for each cause whose full explanation tells of nodes or of other teams' pods."""

    def waiting(name, requests=None, spec=None, **options):
        return pod(name, quota="ads", requests=requests, spec=KOORD_SCHEDULER | (spec or {}), **options)

    taint = {"key": "dedicated", "value": "hush-taint", "effect": "NoSchedule"}
    yield node("hush-tainted", allocatable={"pods": 9}, labels={"rack": "r1"}) | {"spec": {"taints": [taint]}}
    yield waiting("intolerant", spec={"nodeSelector": {"rack": "r1"}})

    yield node("hush-cards", allocatable={"pods": 9, GPU: 2, LICENCE: 6133, SEAT: 1})
    card = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100", GPU_MEMORY: "16Gi"}
    cards = [
        {"type": "gpu", "minor": minor, "id": f"{minor}", "health": not minor, "resources": card} for minor in (0, 1)
    ]
    yield manifest("Device", "hush-cards", spec={"devices": cards})
    yield waiting("two-cards", {GPU: 2})
    yield waiting("too-large", {LICENCE: 8000})

    group = {"name": "ours", "min-available": "1", "groups": '["default/ours", "hush-namespace/hush-gang"]'}
    yield waiting("member", annotations={f"gang.scheduling.koordinator.sh/{k}": v for k, v in group.items()})

    yield pod("hush-victim", requests={SEAT: 1}, namespace="hush-namespace", node="hush-cards")
    yield waiting("urgent", {SEAT: 1}, {"schedulerName": "default-scheduler"}, priority_class="koord-prod")


def _owed():
    """``hush-owed`` waits for the one slot, which ``hush-holder`` has borrowed."""
    slot = {"example.com/hush-slot": 1}
    yield node("hush-slots", allocatable={"pods": 9} | slot)
    yield quota("hush-owed", min=slot, max=slot)
    yield quota("hush-holder", max=slot)
    yield pod("hush-borrowed", quota="hush-holder", requests=slot, node="hush-slots")
    yield pod("hush-claim", quota="hush-owed", requests=slot, spec=KOORD_SCHEDULER)


def _people(elsewhere):
    places = {
        "subtree": {"quota": "dept"},
        "cluster": {"cluster": Cluster.objects.get(name=CLUSTER)},
        "elsewhere": {"cluster": elsewhere},
        "global": {},
    }
    for place, where in places.items():
        for role in ROLES:
            people.user(f"{place}-{role}", role, **where)
    people.user("nobody")
    colleague = people.user("colleague", "viewer", quota="ads")
    stranger = people.user("hush-user", "editor", quota="hush-sibling")
    people.rest(stranger)
    return {
        "grant": Grant.objects.get(user=colleague).pk,
        "their_grant": Grant.objects.get(user=stranger).pk,
        "their_token": stranger.tokens.get().pk,
        "group": Group.objects.create(name="hush-group").pk,
    }


def _changes(stack, kube):
    api = people.rest(people.user("operator", "admin"))
    until = f"expires_at={timezone.now() + timedelta(days=1):%Y-%m-%dT%H:%M:%SZ}"

    def made(state, *operations, query="", client=api):
        answer = change(client, *operations, query=f"confirm=true&{query}")
        latest = Change.objects.latest("pk")
        assert latest.state == state, answer.json()
        return latest.pk

    reason = "reason=hush-reason"
    ids = {
        "loan": made("applied", update("search", max={"cpu": 51}), query=until),
        "their_loan": made("applied", update("hush-sibling", max={"cpu": 99}), query=f"{until}&{reason}"),
        "proposal": made("proposed", update("search", min={"cpu": 6}), query="propose=true"),
        "harmful": made("applied", update("dept", shared_weight={"cpu": 9000})),
        "move": made("applied", update("incomer", parent="dept")),
        "mixed": made("applied", update("ads", min={"cpu": 21}), update("hush-sibling", min={"cpu": 36})),
        "their_proposal": made("proposed", update("hush-sibling", min={"cpu": 34}), query=f"propose=true&{reason}"),
    }
    pods = {"default/hush-borrowed": kube.get("Pod", "hush-borrowed", "default")["metadata"]["uid"]}
    proposed = api.post(f"{API}/quotas/hush-owed/reclaim/?confirm=true&propose=true", {"pods": pods})
    ids["reclaim"] = proposed.json()["id"]
    assert [harm.object for harm in Change.objects.get(pk=ids["harmful"]).harms] == ["hush-sibling"]
    made("applied", delete("hush-gone"))
    admit_only(kube, "object.spec.max.cpu != '13'", "That would clash with hush-sibling.")
    ids["failed"] = made("failed", update("incomer", max={"cpu": 13}))
    ids["their_failed"] = made("failed", update("hush-origin", max={"cpu": 13}))
    lead = people.rest(Grant.objects.get(user__username="subtree-editor").user)
    refused = change(lead, update("incomer", max={"cpu": 13}))
    ids["refusal"] = refused.text
    ids["own_failed"] = refused.json()["change"]

    rule = {"name": "hush-rule", "nodeSelector": {"matchLabels": {"pool": "hush-pool"}}, "enable": True}
    assert api.put(f"{API}/node-policies/colocation/", {"nodeConfigs": [rule]}).status_code == 200
    for whose, name in {"": "search", "their_": "hush-sibling"}.items():
        for state, query in {"schedule": "", "proposed_schedule": "propose=true", "paused_schedule": ""}.items():
            answer = repeat(api, update(name, max={"cpu": 101}), weekly=window(6, 8), query=f"confirm=true&{query}")
            ids[whose + state] = answer.json()["id"]
        assert api.post(f"{answer['Location']}pause/").status_code == 200
        ids[f"{whose}scheduled"] = made("scheduled", update(name, max={"cpu": 102}), query=f"starts_at={later(7)}")
    assert api.post(f"{API}/pins/", {"kind": "quota", "name": "hush-origin"}).status_code == 201
    kube.patch("ElasticQuota", "hush-top", {"spec": {"min": {"cpu": "91"}}}, "default")
    stack.settle()
    return ids | {"queued": _queued(made("proposed", update("search", max={"cpu": 49}), query="propose=true"))}


def _queued(proposal):
    """It stays queued, as it seems to wait for another try and no sweep runs."""
    waiting = Problem("waiting", "", "", "hush-webhook does not answer.", (WHOLE_CLUSTER,))
    Change.objects.filter(pk=proposal).update(state="queued", problems=[waiting], locks={})
    return proposal
