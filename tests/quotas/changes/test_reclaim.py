"""A reclaim, through the write path and a real API server. No kubelet runs, so an evicted pod stays terminating."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.conf import settings
from django.utils import timezone
from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from koordui.changes import apply
from koordui.changes.models import Change, Step
from koordui.cluster.client import ApiClient
from koordui.cluster.connection import ApiError
from koordui.core.pods import POD, PREEMPTIBLE_LABEL
from quotas.evictions.models import Eviction
from quotas.reclaim import client
from tests import people
from tests.browsing import assert_accessible
from tests.builders import node, pod, quota
from tests.people import API, PAGES
from tests.quotas.changes.helpers import change
from tests.quotas.scene import GPU, KOORD
from tests.stack import eventually

RECLAIM, PAGE = f"{API}/quotas/owed/reclaim/", f"{PAGES}/quotas/owed/reclaim/"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
VICTIMS = {"held-0", "held-1"}


def worker(name, team, cards, where=None):
    owner = f"Job/{name.partition('-')[0]}"
    labels = {"app": owner[4:]}
    return pod(name, quota=team, requests={GPU: cards}, node=where, owner=owner, labels=labels, spec=KOORD)


def run(kube, name, team="neighbour"):
    kube.create(worker(name, team, 2, "n1"))


@pytest.fixture
def owed(mirror):
    """`neighbour` holds all 8 cards with a min of 4, and `owed` waits for its 4."""
    mirror.create(node("n1", allocatable={"cpu": 8, "pods": 20, GPU: 8}))
    for name in ("owed", "neighbour"):
        mirror.create(quota(name, min={GPU: 4}, max={GPU: 8}))
    for name in ("held-0", "held-1", "other-0", "other-1"):
        manifest = worker(name, "neighbour", 2, "n1")
        # The API server assigns its own.
        manifest["metadata"]["uid"] = f"uid-of-{name}"
        mirror.create(manifest)
    mirror.create(worker("train-0", "owed", 4))
    mirror.settle()


@pytest.fixture
def add_budget(kube):
    """No controller runs, so this also writes the budget's status."""

    def add(name, allowed):
        for victim in VICTIMS:
            ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            kube.patch_status("Pod", victim, ready, "default")
        spec = {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "held"}}}
        budget = kube.request("POST", BUDGETS, {"metadata": {"name": name}, "spec": spec})
        status = {"observedGeneration": 1, "disruptionsAllowed": allowed, "currentHealthy": 2, "desiredHealthy": 1}
        kube.request("PUT", f"{BUDGETS}/{name}/status", budget | {"status": status | {"expectedPods": 2}})

    yield add
    kube.request("DELETE", BUDGETS)


def previewed(api, **body):
    response = api.post(f"{RECLAIM}?dry_run=true", body)
    assert response.status_code == 200, response.json()
    return response.json()["preview"]["pod"]["pods"]


def reclaim(api, pods=None, query="", **headers):
    return api.post(f"{RECLAIM}?confirm=true&{query}", {"pods": pods or previewed(api)}, headers=headers)


def evicted(kube):
    return {one["metadata"]["name"] for one in kube.list("Pod") if "deletionTimestamp" in one["metadata"]}


def codes(response):
    return [error["code"] for error in response.json()["errors"]]


def ended(number):
    return eventually(lambda: Change.objects.exclude(state__in=Change.IN_PROGRESS).filter(pk=number).first(), 90)


# Without a cluster


def test_a_dry_run_chooses_the_victims_and_says_what_starts(owed, api):
    answer = api.post(f"{RECLAIM}?dry_run=true", {}).json()
    assert [(one["action"], one["name"]) for one in answer["operations"]] == [
        ("evict", "default/held-0"),
        ("evict", "default/held-1"),
    ]
    assert answer["preview"]["pod"] == {
        "outcome": "Evicting 2 pods makes room, and 1 pod of owed starts.",
        "pods": {"default/held-0": "uid-of-held-0", "default/held-1": "uid-of-held-1"},
        "started": [{"workload": "default/Job/train", "pods": ["default/train-0"], "waiting": 0}],
        "holders": [{"quota": "neighbour", "resource": "gpu", "before": "8", "after": "4", "min": "4"}],
        "fewest": True,
        "certain": True,
    }
    assert list(previewed(api, spare=["default/Job/held"])) == ["default/other-0", "default/other-1"]
    assert codes(api.post(f"{API}/quotas/neighbour/reclaim/?dry_run=true", {})) == ["not_waiting"]
    assert not Change.objects.filter(source="api").exists()


def test_it_needs_the_previewed_pods_a_confirmation_and_an_unfrozen_cluster(owed, api, cluster):
    pods = previewed(api)
    assert codes(api.post(f"{RECLAIM}?confirm=true", {})) == ["invalid"]
    assert codes(api.post(RECLAIM, {"pods": pods})) == ["evicts"]
    assert codes(reclaim(api, pods | {"default/held-0": "another"})) == ["victim_changed"]
    assert codes(reclaim(api, pods | {"default/other-0": "uid-of-other-0"})) == ["below_min"]
    assert codes(reclaim(api, {"default/held-0": "uid-of-held-0"})) == ["would_not_start"]
    assert codes(reclaim(api, {"no such\0pod": "uid"})) == ["victim_changed"]
    assert reclaim(api, pods, "expires_at=2999-01-01T00:00:00Z").status_code == 400
    cluster.update(frozen=True)
    assert codes(reclaim(api, pods)) == ["frozen"]
    assert not Change.objects.filter(source="api").exists()


def test_the_generic_paths_evict_nothing(owed, api):
    operation = {"kind": "pod", "action": "evict", "name": "default/held-0"}
    refused = change(api, operation, query="confirm=true").json()["errors"]
    assert [(error["code"], error["field"]) for error in refused] == [("invalid", "operations.0.kind")]
    assert api.post(f"{API}/pins/", {"kind": "pod", "name": "default/held-0"}).status_code == 400
    api.post(f"{API}/import/?confirm=true&prune=false", worker("held-0", "neighbour", 2))
    assert not Change.objects.filter(source="api").exists()

    number = reclaim(api, query="propose=true").json()["id"]
    approver = people.rest(people.user("second", "editor"))
    end = (timezone.now() + timedelta(hours=1)).isoformat()
    as_loan = approver.post(f"{API}/changes/{number}/approve/", {"confirm": True, "expires_at": end})
    assert codes(as_loan) == ["irreversible"]
    Change.objects.filter(pk=number).update(state=Change.State.PARTIAL)
    for verb in ("revert", "resume"):
        assert codes(api.post(f"{API}/changes/{number}/{verb}/?confirm=true", {})) == ["irreversible"]


def test_a_viewer_may_only_propose_and_a_subtree_learns_nothing(owed, api, admin):
    pods, viewer = previewed(api), people.rest(people.user("viewer", "viewer"))
    assert reclaim(viewer, pods).status_code == 403
    number = reclaim(viewer, pods, "propose=true").json()["id"]
    assert AuditEntry.objects.filter(change=number, action="pod.evict").count() == 2
    for name in ("owed", "neighbour"):
        lead = people.user(f"{name}-lead", "admin", quota=name)
        rest, pages = people.rest(lead), people.session(lead)
        for query in ("dry_run=true", "confirm=true&propose=true"):
            assert rest.post(f"{RECLAIM}?{query}", {"pods": pods}).status_code == 403
        assert pages.get(PAGE).status_code == 403
        assert rest.get(f"{API}/changes/{number}/").status_code == 404
        assert rest.post(f"{API}/changes/{number}/approve/?confirm=true", {}).status_code == 404
        for response in (rest.get(f"{API}/changes/"), rest.get("/api/v1/audit/"), rest.get(f"{API}/findings/")):
            assert response.status_code == 200
            assert "held-0" not in response.content.decode()
        assert "/reclaim/" not in pages.get(f"{PAGES}/quotas/{name}/").content.decode()


# With a real API server


def test_exactly_the_previewed_pods_are_evicted_once(stack, kube, owed, api):
    pods, key = previewed(api), {"Idempotency-Key": "once"}
    made = reclaim(api, pods, "reason=Deadline", **key)
    assert made.status_code in (201, 202)
    number = made.json()["id"]
    assert ended(number).state == "applied"
    assert evicted(kube) == VICTIMS
    assert reclaim(api, pods, "reason=Deadline", **key).json()["id"] == number
    stack.settle()
    assert codes(reclaim(api, pods)) == ["victim_changed"] * 2
    assert codes(api.post(f"{RECLAIM}?dry_run=true", {})) == ["starts_anyway"]
    entries = AuditEntry.objects.filter(action="pod.evict").values_list("object", "actor", "reason", "outcome")
    assert set(entries) == {(key, "admin", "Deadline", "applied") for key in pods}
    recorded = Eviction.objects.values_list("key", "cause", "change", "for_quota")
    assert set(recorded) == {(key, "reclaim", number, "owed") for key in pods}


def test_two_reclaims_at_once_do_not_take_the_holder_below_its_min(stack, kube, owed, api, admin):
    plans = previewed(api), previewed(api, spare=["default/Job/held"])
    clients = [people.rest(people.user(name, "editor")) for name in ("one", "two")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(reclaim, clients, plans))
    states = [ended(number).state for number in Change.objects.filter(source="api").values_list("pk", flat=True)]
    assert states.count("applied") == 1
    assert len(evicted(kube)) == 2


def _recreate(kube):
    kube.delete("Pod", "held-1", "default")
    run(kube, "held-1")


def _raise_min(kube):
    kube.patch("ElasticQuota", "owed", {"spec": {"min": {GPU: "0"}}}, "default")
    kube.patch("ElasticQuota", "neighbour", {"spec": {"min": {GPU: "8"}}}, "default")


SINCE = {
    "victim_changed": _recreate,
    "not_waiting": lambda kube: kube.delete("Pod", "train-0", "default"),
    "beyond_min": _raise_min,
    "below_min": lambda kube: kube.delete("Pod", "other-0", "default"),
}


@pytest.mark.parametrize("code", SINCE)
def test_the_approver_and_the_worker_both_check_again(stack, kube, owed, api, code):
    number = reclaim(api, query="propose=true").json()["id"]
    SINCE[code](kube)
    stack.settle()
    approver = people.user("second", "editor")
    assert codes(people.rest(approver).post(f"{API}/changes/{number}/approve/?confirm=true", {})) == [code]
    # As if the approval had come just before.
    Change.objects.filter(pk=number).update(state=Change.State.QUEUED, approver=approver, decided_by="second")
    apply.apply_pending(Change.objects.get(pk=number).cluster_id)
    assert [problem.code for problem in ended(number).problems] == [code]
    assert not evicted(kube)


def test_an_approved_reclaim_is_applied(kube, owed, api, cluster):
    cluster.update(require_approval=True)
    proposed = reclaim(api).json()
    assert (proposed["state"], evicted(kube)) == ("proposed", set())
    people.rest(people.user("second", "editor")).post(f"{API}/changes/{proposed['id']}/approve/?confirm=true", {})
    assert (ended(proposed["id"]).state, evicted(kube)) == ("applied", VICTIMS)


@pytest.mark.parametrize(
    ("allowed", "message"),
    [
        ([0], "default/budget-0 allows 0 evictions now, but the reclaim needs 2"),
        ([1], "default/budget-0 allows 1 eviction now, but the reclaim needs 2"),
        ([2, 2], "more than one PodDisruptionBudget"),
    ],
)
def test_a_disruption_budget_stops_all_the_evictions(kube, owed, api, add_budget, allowed, message):
    for index, count in enumerate(allowed):
        add_budget(f"budget-{index}", count)
    made = Change.objects.filter(source="api")
    reclaim(api)
    failed = ended(made.get().pk)
    assert (failed.state, evicted(kube), Eviction.objects.count()) == ("failed", set(), 0)
    assert message in failed.problems[0].message
    assert kube.request("GET", f"{BUDGETS}/budget-0")["status"]["disruptionsAllowed"] == allowed[0]


class Crash(BaseException):
    pass


@pytest.fixture
def apply_here(stack, owed, api, cluster, monkeypatch):
    """Applies a reclaim in this process, with `on_evict` in place of each real eviction. Then a worker takes over."""

    def run_with(on_evict):
        stack.stop("apply", grace=0)
        number, evict = reclaim(api, query="propose=true").json()["id"], client.evict
        Change.objects.filter(pk=number).update(state=Change.State.QUEUED)

        def intercepted(api, victim, dry_run=False):
            return evict(api, victim, True) if dry_run else on_evict(victim.name, lambda: evict(api, victim))

        monkeypatch.setattr(client, "evict", intercepted)
        with contextlib.suppress(Crash):
            apply.apply_pending(cluster.pk)
        return number

    return run_with


def finished_by_a_worker(stack, number):
    assert list(Step.objects.values_list("state", flat=True)) == ["sent", "planned"]
    stack.start("apply")
    return ended(number).state


def test_a_crash_between_recording_and_sending_loses_no_eviction(stack, kube, apply_here):
    def crash(name, send):
        raise Crash

    number = apply_here(crash)
    assert not evicted(kube)
    assert (finished_by_a_worker(stack, number), evicted(kube)) == ("applied", VICTIMS)


def crash_after_sending(name, send):
    send()
    raise Crash


def test_a_crash_after_sending_does_not_evict_the_recreated_pod(stack, kube, apply_here):
    number = apply_here(crash_after_sending)
    kube.delete("Pod", "held-0", "default")
    kube.create(worker("held-0", "neighbour", 2))
    stack.settle()
    assert (finished_by_a_worker(stack, number), evicted(kube)) == ("applied", {"held-1"})
    assert set(Eviction.objects.values_list("key", "cause")) == {(f"default/{name}", "reclaim") for name in VICTIMS}


@pytest.mark.parametrize("code", ["not_waiting", "would_not_start"])
def test_after_a_crash_the_rest_are_not_evicted_for_nothing(stack, kube, apply_here, code):
    number = apply_here(crash_after_sending)
    kube.delete("Pod", "held-0", "default")
    if code == "not_waiting":
        kube.delete("Pod", "train-0", "default")
    else:
        run(kube, "held-0")
    stack.settle()
    assert (finished_by_a_worker(stack, number), evicted(kube)) == ("partial", set())
    assert [problem.code for problem in ended(number).problems] == [code]
    assert list(Eviction.objects.values_list("key", "cause")) == [("default/held-0", "reclaim")]


def test_a_pod_that_is_recreated_just_before_the_request_is_safe(kube, apply_here):
    def recreate_first(name, send):
        if name == "held-1":
            _recreate(kube)
        send()

    assert (ended(apply_here(recreate_first)).state, evicted(kube)) == ("applied", {"held-0"})
    assert list(Eviction.objects.values_list("key", flat=True)) == ["default/held-0"]


def test_a_budget_that_runs_out_halfway_ends_the_change(kube, apply_here, add_budget, api):
    def use_up_budget(name, send):
        if name == "held-1" and not kube.request("GET", BUDGETS)["items"]:
            add_budget("late", 0)
        send()

    stopped = Change.objects.get(pk=apply_here(use_up_budget))
    assert (stopped.state, evicted(kube)) == ("partial", {"held-0"})
    assert "refused to evict default/held-1" in stopped.problems[0].message
    assert "disruption budget" in stopped.problems[0].message
    assert "partial_changes" not in api.get(f"{API}/findings/").content.decode()


def test_a_missing_permission_names_the_charts_switch(stack, kube, owed, cluster, monkeypatch):
    rules = [{"apiGroups": [""], "resources": ["namespaces", "pods"], "verbs": ["get"]}]
    monkeypatch.setattr(settings, "KUBECONFIG", str(stack.plane.kubeconfig_for("no-evictions", rules)))
    with pytest.raises(ApiError) as raised:
        client.refusals(ApiClient(cluster), [POD.read(kube.get("Pod", "held-0", "default"))])
    assert "create on pods/eviction, or set `reclaim=true` in the Helm chart" in raised.value.explained


def test_a_double_click_makes_one_change_and_a_changed_victim_none(stack, kube, owed, admin):
    pages = people.session(admin)

    def form():
        page = pages.get(PAGE).content.decode()
        fields = ("pods", "confirm", "csrfmiddlewaretoken")
        return {name: re.findall(f'name="{name}" value="([^"]+)"', page) for name in fields}

    shown = form()
    assert "Nothing was evicted yet" in pages.post(PAGE, shown | {"confirm": ""}).content.decode()
    kube.patch("Pod", "held-0", {"metadata": {"labels": {PREEMPTIBLE_LABEL: "false"}}}, "default")
    stack.settle()
    assert 'data-code="not_preemptible"' in pages.post(PAGE, shown).content.decode()
    shown = form()
    first, second = pages.post(PAGE, shown), pages.post(PAGE, shown)
    assert first["Location"] == second["Location"]
    assert ended(Change.objects.get(source="console").pk).state == "applied"
    assert evicted(kube) == {"held-1", "other-0"}


def test_from_the_waiting_workload_to_the_eviction_in_a_browser(kube, owed, admin, api, visit):
    page = visit(admin)
    page.goto(f"{PAGES}/pending/{api.get(f'{API}/pending/').json()['results'][0]['id']}/")
    page.get_by_role("link", name="Preview a reclaim").click()
    expect(page.locator("#reclaim-outcome")).to_contain_text("Evicting 2 pods makes room")
    assert_accessible(page)
    page.get_by_role("link", name="Spare default/Job/held").click()
    expect(page.locator("#victims")).to_contain_text("other-1")
    page.get_by_label("I have read this").check()
    page.get_by_role("button", name="Evict 2 pods").click()
    eventually(lambda: evicted(kube) == {"other-0", "other-1"})
    page.goto(Change.objects.get(source="console").get_absolute_url())
    expect(page.locator("#victims")).to_contain_text("to start default/Job/train")
    expect(page.get_by_role("link", name="Revert")).to_have_count(0)
