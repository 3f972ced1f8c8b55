import random
import time

from koordui.cluster.watches import NODES, PODS
from noderesources.engine.records import GPU_MODEL
from quotas.engine.admission import admit
from quotas.engine.demand import is_pending
from quotas.engine.gpu_account import cluster_account, gpus_by_key, quota_accounts, subtree_gpus
from quotas.engine.records import BUDGETS, BUILT_IN
from quotas.engine.status import compute_from
from quotas.models import ClusterTotals, PendingWorkload, PodRequestSum, Quota
from quotas.reconcile import pod_requests
from quotas.snapshot import Snapshot, decorators, pod_locations, pods_of
from quotas.watches import QUOTAS
from tests.builders import node, pod, quota

GPU = "nvidia.com/gpu"


def assert_rows_equal_a_fresh_computation(cluster):
    quotas, pods, nodes = (list(source.records(cluster).values()) for source in (QUOTAS, PODS, NODES))
    state = compute_from(quotas, pods, nodes, cluster.config, time.time())
    decorated = decorators().compute(quotas, pods, nodes, cluster.config, time.time())
    rows = Quota.objects.filter(cluster=cluster)
    assert {row.name: row.status for row in rows} == {n: f for n, f in state.statuses.items() if n not in BUILT_IN}
    for row in rows:
        own = decorated.statuses[row.name]
        assert {budget.resource: budget.used for budget in row.budgets} == {
            r: own.used.get(r, 0) for r in own.quota.caps
        }
    assert (Snapshot(cluster).state.statuses, Snapshot(cluster).state.total) == (state.statuses, state.total)
    gpus = gpus_by_key(pods, nodes, cluster.config, time.time())
    accounts = quota_accounts(state, subtree_gpus(state, gpus), decorated)
    assert {row.name: row.gpus for row in rows} == {row.name: accounts.get(row.name, []) for row in rows}
    assert ClusterTotals.objects.get(cluster=cluster).gpus == cluster_account(state, gpus)
    admissions = {
        f"{row.namespace}/{name}": (pod_set.admission, pod_set.budget)
        for row in PendingWorkload.objects.all()
        for pod_set in row.pod_sets
        for name in pod_set.pods
    }
    assert admissions == {
        p.key: (admit(state, p), admit(decorated, decorators().pod(p)) if decorated.capped else None)
        for p in pods
        if is_pending(p)
    }
    places = {(p.namespace, p.quota_label): state.tree.place((p.namespace, p.quota_label)).quota for p in pods}
    assert {(row.namespace, row.quota_label): row.quota for row in PodRequestSum.objects.all()} == places


def random_manifest(dice):
    kind, number = dice.choice(["quota", "pod", "pod", "node"]), dice.randrange
    model = {GPU_MODEL: dice.choice(["A100", "H100"])}
    if kind == "node":
        return node(f"n{number(3)}", allocatable={"cpu": number(20)} | dice.choice([{}, {GPU: 4}]), labels=model)
    if kind == "quota":
        return quota(
            f"q{number(5)}",
            parent=dice.choice([None, "q0", "q1"]),
            is_parent=True,
            min=number(6),
            max={"cpu": number(20), GPU: 4},
            namespaces=dice.choice([None, ["default"]]),
            annotations={BUDGETS: f'{{"A100": {number(3)}}}'},
        )
    return pod(
        f"p{number(14)}",
        requests={"cpu": number(1, 5), GPU: number(2)},
        quota=dice.choice([None, *(f"q{index}" for index in range(5))]),
        node=dice.choice([None, None, "n0", "n1", "n2"]),
        preemptible=number(4) > 0,
        owner=dice.choice([None, "Job/train"]),
        phase=dice.choice([None, None, None, "Succeeded"]),
        spec={"nodeSelector": model},
    )


def test_stored_rows_equal_a_fresh_computation_after_random_churn(stack, kube, cluster):
    dice, present = random.Random(7), set()
    for _ in range(8):
        for manifest in (random_manifest(dice) for _ in range(9)):
            meta = manifest["metadata"]
            key = manifest["kind"], meta["name"], meta.get("namespace", "")
            if key in present:
                kube.delete(*key)
                present.remove(key)
            if dice.random() < 0.8:
                kube.create(manifest)
                present.add(key)
        stack.settle()
        assert_rows_equal_a_fresh_computation(cluster)


def test_a_new_quota_rewrites_no_other_row(mirror):
    for name in "bcd":
        mirror.create(quota(name, min=1, max=4))
    mirror.settle()
    Quota.objects.update(rest_json="untouched")
    mirror.create(quota("a", min=1, max=4))
    mirror.settle()
    assert [row.name for row in Quota.objects.exclude(rest_json="untouched")] == ["a"]


def test_broken_quotas_get_rows_that_name_each_problem(stack, kube):
    leaving = quota("leaving", is_parent=True, max=4)
    leaving["metadata"]["finalizers"] = ["example.com/hold"]
    for manifest in (
        quota("orphan", parent="gone", max=4),
        quota("hen", parent="egg", is_parent=True, max=4),
        quota("egg", parent="hen", is_parent=True, max=4),
        quota("twin", max=4),
        quota("twin", max=4, namespace="kube-system"),
        quota("garbled", max=4, annotations={BUDGETS: "{"}),
        leaving,
        quota("heir", parent="leaving", max=4),
    ):
        kube.create(manifest)
    kube.delete("ElasticQuota", "leaving", "default")
    try:
        stack.settle()
        found = {row.path: [problem.code for problem in row.defects] for row in Quota.objects.all()}
    finally:
        kube.patch("ElasticQuota", "leaving", {"metadata": {"finalizers": None}}, "default")
    assert found == {
        "/orphan/": ["parent_missing"],
        "/egg/": ["cycle"],
        "/egg/hen/": ["cycle"],
        "/twin/": ["duplicate_name"],
        "/garbled/": ["malformed_annotation"],
        "/leaving/": ["being_deleted"],
        "/leaving/heir/": [],
    }


def test_previews_get_pods_by_group_and_rules_see_finished_ones(mirror, cluster):
    mirror.create(pod("waits", quota="a", requests=1))
    mirror.create(pod("runs", quota="a", requests=1, node="n"))
    mirror.create(pod("done", quota="b", requests=1, node="n", phase="Succeeded"))
    mirror.settle()
    groups = [("default", "a"), ("default", "b")]
    assert [found.name for found in pods_of(cluster, groups, "pending")] == ["waits"]
    assert [found.name for found in pods_of(cluster, groups, "assigned")] == ["runs"]
    assert [label in pod_locations(cluster).quota_labels for label in "abc"] == [True, True, False]


def test_sums_stay_right_when_a_quota_has_many_buckets_of_pods(mirror, cluster, monkeypatch):
    monkeypatch.setattr(pod_requests, "_LARGEST_MEAN_BUCKET", 2)
    monkeypatch.setattr(pod_requests, "_BUCKETS_AT_ONCE", 3)
    monkeypatch.setattr(pod_requests, "_KEYS_AT_ONCE", 1)
    for name in "A100", "H100":
        mirror.create(node(name, allocatable={"cpu": 500, GPU: 40}, labels={GPU_MODEL: name}))
        mirror.create(quota(name.lower(), max={"cpu": 500, GPU: 40}))
    for number in range(40):
        requests, team = {"cpu": number + 1, GPU: 1}, "h100" if number % 5 else "a100"
        mirror.create(pod(f"p{number}", requests=requests, quota=team, node="A100" if number % 3 else "H100"))
    for number in range(1, 6):
        mirror.settle()
        assert_rows_equal_a_fresh_computation(cluster)
        mirror.delete("Pod", f"p{number}", "default")
        mirror.patch_status("Pod", f"p{number + 20}", {"phase": "Succeeded"}, "default")
