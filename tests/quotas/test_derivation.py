import json
import random

import pytest

from koordui.accounts.access import Access
from quotas import snapshot
from quotas.engine import records
from quotas.engine.derivation import derive
from quotas.models import ClusterTotals, Quota
from quotas.scope import QuotaScope
from tests.builders import node, pod, quota
from tests.people import API, PAGES
from tests.quotas import scene


def random_quota(dice, number):
    """Some have a missing or built-in parent, are in a cycle or in another tree, share a name, or are being deleted."""
    parent = dice.choice([None, None, *(f"q{index % 4}" for index in range(number + 2))])
    tree = dice.choice([*[{}] * 5, {records.TREE_ID: "t"}, {records.TREE_ID: "t", records.IS_ROOT: "true"}])
    manifest = quota(
        f"q{number % 20}",
        namespace=f"n{number}",
        parent=parent if dice.random() < 0.9 else dice.choice(["gone", records.DEFAULT]),
        is_parent=True,
        lends=dice.random() < 0.8,
        min=dice.randrange(6),
        max={"cpu": dice.randrange(30)} | dice.choice([{}, {"memory": "8Gi"}]),
        labels=tree,
        annotations={records.TOTAL_RESOURCE: json.dumps({"cpu": "7"})},
    )
    if dice.random() < 0.1:
        manifest["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    return manifest


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("overrides", [{}, {"MultiQuotaTree": True}, {"version": "v1.5"}], ids=str)
def test_the_rows_give_the_derivation_that_the_whole_tree_gives(mirror, cluster, admin, overrides, seed):
    dice = random.Random(seed)
    cluster.update(overrides=overrides)
    mirror.create(node("n", allocatable={"cpu": 40, "memory": "16Gi"}))
    for number in range(24):
        mirror.create(random_quota(dice, number))
    for number in range(40):
        requests, name = {"cpu": dice.randrange(1, 5), "memory": "1Gi"}, f"q{dice.randrange(22)}"
        mirror.create(pod(f"p{number}", requests=requests, quota=name, node=dice.choice([None, "n"])))
    mirror.settle()
    scope, state = QuotaScope(Access(admin), cluster), snapshot.Snapshot(cluster).state

    found = {row.name: scope.derivation(row) for row in scope.quotas()}

    assert found == {name: derive(state, name) if name in state.statuses else {} for name in found}
    assert any(found.values())


def test_a_derivation_does_not_compute_the_tree(mirror, api, client, admin, monkeypatch):
    scene.build(mirror)
    client.force_login(admin)
    monkeypatch.setattr(snapshot.Snapshot, "__init__", None)
    assert api.get(f"{API}/quotas/vision/derivation/").json()["resources"]
    assert b"step-research" in client.get(f"{PAGES}/quotas/vision/runtime/").content


@pytest.mark.parametrize(
    "outdate",
    [lambda: ClusterTotals.objects.update(available=None), lambda: Quota.objects.filter(name="research").delete()],
    ids=["after an upgrade", "while the reconciler writes"],
)
def test_incomplete_rows_give_the_same_derivation(mirror, api, outdate):
    scene.build(mirror)
    expected = api.get(f"{API}/quotas/vision/derivation/").json()
    outdate()
    assert api.get(f"{API}/quotas/vision/derivation/").json() == expected
