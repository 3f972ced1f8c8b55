"""Changes to many quotas pass the real webhook step by step, and the real scheduler computes koordui's runtimes."""

import json
from random import Random

import pytest
from msgspec.structs import replace

from koordui.sandbox.resources import manifest
from quotas.engine import records
from quotas.engine.manifests import quota_manifest
from tests import builders
from tests.conformance.test_recorded import nonzero
from tests.koordinator.configuration import SCHEDULER
from tests.koordinator.live_cluster import BUILT_IN_QUOTAS, LiveCluster
from tests.people import API
from tests.quotas.engine.changes import full_tree
from tests.stack import eventually

SEEDS = 6
CHANGES = 4
PUBLISHED = {"runtime": "quota.scheduling.koordinator.sh/runtime", "request": "quota.scheduling.koordinator.sh/request"}


def random_tree(random):
    """Parents have little min to spare. Each has a child, or the scheduler would never compute its runtime."""
    specs = full_tree(random)
    parents = {spec.labels[records.PARENT] for spec in specs.values()}
    for name, spec in specs.items():
        labels = spec.labels | {records.IS_PARENT: str(name in parents).lower()}
        labels[records.ALLOW_LENT] = random.choice(["true", "true", "false"])
        weights = {records.SHARED_WEIGHT: json.dumps({key: str(random.randint(1, 9)) for key in spec.max})}
        specs[name] = replace(spec, labels=labels, annotations=spec.annotations | weights)
    return [quota_manifest(name, spec) for name, spec in specs.items()]


def shape(quotas):
    def fields(quota):
        labels, limits = quota["metadata"]["labels"], quota["spec"]
        namespaces = json.loads(quota["metadata"]["annotations"].get(records.NAMESPACES, "[]"))
        is_parent = labels.get(records.IS_PARENT) == "true"
        return labels[records.PARENT], is_parent, namespaces, nonzero(limits.get("min", {})), nonzero(limits["max"])

    return {
        each["metadata"]["name"]: fields(each) for each in quotas if each["metadata"]["name"] not in BUILT_IN_QUOTAS
    }


def apply_tree(api, quotas):
    """Replace all the quotas in one change. Returns whether koordui found an order of steps for it."""
    path, body = f"{API}/import/?prune=true&confirm=true", {"apiVersion": "v1", "kind": "List", "items": quotas}
    preview = api.post(f"{path}&dry_run=true", body)
    if preview.status_code == 400:
        assert {error["code"] for error in preview.json()["errors"]} == {"no_order"}
        return False
    response = api.post(path, body)
    assert response.status_code in (200, 201, 202), response.json()
    if response.status_code == 202:
        eventually(lambda: api.get(response["Location"]).json()["state"] == "applied")
    return True


def add_pods(kube, random, quotas):
    leaves = [each["metadata"]["name"] for each in quotas if each["metadata"]["labels"][records.IS_PARENT] == "false"]
    for index in range(random.randint(4, 12)):
        requests = {"cpu": f"{random.randint(1, 150) * 100}m", "memory": random.randint(0, 15)}
        spec = {"schedulerName": SCHEDULER}
        kube.create(builders.pod(f"p{index}", requests=requests, quota=random.choice(leaves), spec=spec))


def assert_same_values(kube, api):
    stored = {quota["metadata"]["name"]: quota for quota in kube.list("ElasticQuota", "quotas")}
    computed = {quota["name"]: quota for quota in api.get(f"{API}/quota-tree/").json()["results"]}
    for name, quota in stored.items():
        for field, annotation in PUBLISHED.items():
            published = json.loads(quota["metadata"]["annotations"].get(annotation, "{}"))
            assert nonzero(computed[name][field]) == nonzero(published), (name, field)
        assert nonzero(computed[name]["used"]) == nonzero(quota.get("status", {}).get("used", {})), name
    return stored


@pytest.fixture
def webhook(start_manager):
    start_manager()


def test_ordered_steps_pass_the_webhook_and_runtimes_match(seed, stack, kube, api, webhook, scheduler):
    random = Random(seed)
    kube.create(manifest("Namespace", "quotas"))
    kube.create(builders.node("n", allocatable={"cpu": random.randint(20, 70), "memory": 60, "pods": 110}))
    applied = 0
    while applied < CHANGES:
        stack.settle()
        quotas = random_tree(random)
        if apply_tree(api, quotas):
            applied += 1
            assert shape(kube.list("ElasticQuota")) == shape(quotas)

    # The scheduler starts only now, because v1.8.0 miscounts requests after a quota moves, until it is restarted.
    add_pods(kube, random, quotas)
    scheduler.start()
    LiveCluster(scheduler).settle()
    stack.settle()
    eventually(lambda: assert_same_values(kube, api), timeout=45, pause=0.5)


def test_the_webhook_refuses_no_step_of_a_large_batch(stack, kube, api, webhook):
    def departments(team_min):
        """Each parent's min is exactly the sum of its children's."""
        parents = [builders.quota(name, min=40 * team_min, max=500, is_parent=True) for name in "abc"]
        teams = [builders.quota(f"{name}{n}", min=team_min, max=500, parent=name) for name in "abc" for n in range(40)]
        return parents + teams

    def mins(quotas):
        return {quota["metadata"]["name"]: nonzero(quota["spec"].get("min", {})) for quota in quotas}

    def refusals():
        metric = "apiserver_admission_webhook_rejection_count{"
        return [line for line in kube.request("GET", "/metrics").splitlines() if line.startswith(metric)]

    before = refusals()
    for quotas in (departments(2), departments(5), departments(1), [builders.quota("last", max=1)]):
        stack.settle()
        assert apply_tree(api, quotas)
        assert mins(kube.list("ElasticQuota")) == mins(quotas)
    assert refusals() == before
    with pytest.raises(OSError, match="denied"):
        kube.create(builders.quota("orphan", max=1, parent="missing"))
    assert refusals() != before
