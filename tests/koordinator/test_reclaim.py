"""A team under its min waits for cards that a neighbour has borrowed. After a reclaim, the real scheduler starts it."""

import pytest

from noderesources.engine.records import GPU_MODEL
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE
from quotas.engine.records import BUDGETS
from tests.builders import pod, quota
from tests.enforcement.scene import gates_of, switch
from tests.koordinator.configuration import scheduler_config_map
from tests.koordinator.live_cluster import LiveCluster, node_of
from tests.koordinator.test_gpu_limits import machine
from tests.people import API
from tests.quotas.scene import GPU, KOORD
from tests.stack import eventually

RECLAIM = f"{API}/quotas/research/reclaim/"


def worker(name, team, cards, **options):
    return pod(name, quota=team, requests={GPU: cards}, owner=f"Job/{team}", spec=KOORD, **options)


def running(live, team):
    return sum(bool(node_of(one)) for key, one in live.settle().items() if key.startswith(f"default/{team}"))


def borrow_everything(scheduler, extra=(), **options):
    live = LiveCluster(scheduler)
    teams = [quota(name, min={GPU: 8}, max={GPU: 16}) for name in ("research", "neighbour")]
    live.create([scheduler_config_map(), *machine("n1", 8), *machine("n2", 8), *teams, *extra])
    live.create([worker(f"neighbour-{index}", "neighbour", 2, **options) for index in range(8)])
    scheduler.start()
    assert running(live, "neighbour") == 8
    return live


@pytest.mark.parametrize(
    ("sizes", "gang", "victims"),
    [([2, 2], False, 2), ([8], False, 4), ([2, 2, 2], True, 3), ([4, 4, 4], False, 4)],
    ids=["two-pods", "whole-node", "gang", "more-than-the-min"],
)
def test_the_owed_pods_start_after_a_reclaim(stack, kube, api, scheduler, sizes, gang, victims):
    live = borrow_everything(scheduler)
    annotations = {GANG_ANNOTATION: "train", MIN_AVAILABLE: str(len(sizes))} if gang else {}
    live.create([worker(f"research-{n}", "research", size, annotations=annotations) for n, size in enumerate(sizes)])
    assert running(live, "research") == 0
    stack.settle()
    assert [row["quota"] for row in api.get(f"{API}/owed/").json()["results"]] == ["research"]

    preview = api.post(f"{RECLAIM}?dry_run=true", {}).json()["preview"]["pod"]
    assert (len(preview["pods"]), preview["certain"], preview["fewest"]) == (victims, True, True)
    made = api.post(f"{RECLAIM}?confirm=true", {"pods": preview["pods"]}).json()
    eventually(lambda: api.get(f"{API}/changes/{made['id']}/").json()["state"] == "applied")
    # The Job replaces its pods while they are still shutting down.
    live.create([worker(f"neighbour-again-{index}", "neighbour", 2) for index in range(victims)])

    eventually(lambda: running(live, "research") == len(preview["started"][0]["pods"]), timeout=60)
    assert running(live, "neighbour") == 8 - victims
    stack.settle()
    assert api.get(f"{API}/owed/").json()["results"] == []
    assert [row["cause"] for row in api.get(f"{API}/evictions/").json()["results"]] == ["reclaim"] * victims


def suspend_the_holder(kube, scheduler):
    kube.delete("Pod", "neighbour-again", "default")


def turn_off_job_preemption(kube, scheduler):
    config = scheduler_config_map(Coscheduling={"enablePreemption": False})
    kube.patch("ConfigMap", config["metadata"]["name"], {"data": config["data"]}, config["metadata"]["namespace"])
    scheduler.start()


@pytest.mark.parametrize(
    ("cards", "free", "priority_class", "remedy"),
    [
        (2, 0, "koord-batch", None),
        (4, 0, "koord-prod", turn_off_job_preemption),
        (4, 2, "koord-prod", suspend_the_holder),
    ],
    ids=["higher-priority", "after-the-first-victim", "beside-the-only-victim"],
)
def test_koordui_is_right_to_refuse_when_a_replacement_would_be_nominated_for_the_room(
    stack, kube, api, scheduler, cards, free, priority_class, remedy
):
    """At equal priority the room stays empty, even after a restart, until a remedy that the refusal names frees it."""
    lowly = pod("lowly", requests=1, spec=KOORD, priority_class="koord-free")
    live = borrow_everything(scheduler, [lowly], priority_class="koord-prod")
    names = [
        one["metadata"]["name"] for one in live.pods().values() if node_of(one) == "n1" and GPU in str(one["spec"])
    ]
    if free:
        kube.delete("Pod", names.pop(), "default")
    live.create([worker("research-0", "research", cards, priority_class=priority_class)])
    assert running(live, "research") == 0
    stack.settle()
    assert [error["code"] for error in api.post(f"{RECLAIM}?dry_run=true", {}).json()["errors"]] == ["taken_first"]

    live.create([worker("neighbour-again", "neighbour", 2, priority_class="koord-prod")])
    live.settle()
    for name in names[: (cards - free) // 2]:
        kube.delete("Pod", name, "default")
        eventually(lambda: live.settle()["default/neighbour-again"]["status"].get("nominatedNodeName"))
    assert running(live, "research") == 0

    if remedy:
        scheduler.start()
        assert running(live, "research") == 0
        remedy(kube, scheduler)
        eventually(lambda: running(live, "research") == 1, timeout=60)


def test_a_reclaim_works_despite_job_preemption_once_the_holders_replacements_are_gated(stack, kube, api, scheduler):
    def give_budget(name):
        kube.patch("ElasticQuota", name, {"metadata": {"annotations": {BUDGETS: '{"H100": "16"}'}}}, "default")
        probe = worker("probe", name, 1)
        eventually(lambda: gates_of(kube.request("POST", "/api/v1/namespaces/default/pods?dryRun=All", probe)))
        stack.settle()

    lowly = pod("lowly", requests=1, spec=KOORD, priority_class="koord-free")
    live = borrow_everything(scheduler, [lowly], priority_class="koord-prod")
    for name in ("n1", "n2"):
        kube.patch("Node", name, {"metadata": {"labels": {GPU_MODEL: "H100"}}})
    stack.settle()
    eventually(lambda: api.patch(f"{API}/?dry_run=true", {"enforce_budgets": True}).status_code == 200)
    switch(api, True)
    give_budget("research")
    live.create([worker("research-0", "research", 4, priority_class="koord-prod")])
    stack.settle()
    assert [error["code"] for error in api.post(f"{RECLAIM}?dry_run=true", {}).json()["errors"]] == ["taken_first"]

    give_budget("neighbour")
    preview = api.post(f"{RECLAIM}?dry_run=true", {}).json()["preview"]["pod"]
    assert (len(preview["pods"]), preview["certain"]) == (2, True)
    made = api.post(f"{RECLAIM}?confirm=true", {"pods": preview["pods"]}).json()
    eventually(lambda: api.get(f"{API}/changes/{made['id']}/").json()["state"] == "applied")
    live.create([worker(f"neighbour-again-{index}", "neighbour", 2, priority_class="koord-prod") for index in range(2)])
    # One victim leaves well before the other, so a replacement would fit first.
    kube.delete("Pod", min(preview["pods"]).split("/")[1], "default")
    stack.settle()
    eventually(lambda: running(live, "research") == 1, timeout=60)
