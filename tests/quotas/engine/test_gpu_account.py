import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD, request_of
from koordui.core.quantity import UNIT
from noderesources.engine.cards import cards_of_pod
from noderesources.engine.records import GPU_MODEL
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from quotas.engine.decorators import Decorator, Decorators, load
from quotas.engine.gpu_account import GpuSums, cluster_account, gpus_by_key, model_of, quota_accounts, subtree_gpus
from quotas.engine.gpu_model import GpuModel, changes_runtimes, with_budgets, with_models
from quotas.engine.records import BUDGETS, BUILT_IN, ELASTIC_QUOTA
from tests.builders import node, pod, quota
from tests.quotas.engine.worlds import GPU, NOW, clusters, quick, read, state_of

SHARE, CORE, RATIO, MEMORY, SHARED = (
    f"koordinator.sh/{name}" for name in ("gpu", "gpu-core", "gpu-memory-ratio", "gpu-memory", "gpu.shared")
)
MODELS = ("A100", "H100")
NODES = [node(model, allocatable={GPU: 16}, labels={GPU_MODEL: model}) for model in MODELS]


def cards(requests, **options):
    record = POD.read(pod("p", requests=requests, **options))
    return cards_of_pod(record, request_of(record, KoordinatorConfig())) / UNIT


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ({"cpu": 4, "koordinator.sh/rdma": 100}, 0),
        ({GPU: 2}, 2),
        ({"amd.com/gpu": 3}, 3),
        ({"dcu.com/gpu": 1}, 1),
        ({SHARE: 50}, 0.5),
        ({"kubernetes.io/gpu": 200}, 2),
        ({CORE: 30, RATIO: 60, SHARED: 1}, 0.6),
        ({CORE: 100, RATIO: 40, SHARED: 2}, 1),
        ({"huawei.com/npu-core": 16, RATIO: 200}, 2),
        ({MEMORY: "10Gi"}, 1),
        ({CORE: 10, MEMORY: "80Gi", SHARED: 2}, 2),
        ({MEMORY: 0, SHARED: 1}, 0),
    ],
)
def test_cards_are_counted_under_every_name(requests, expected):
    assert cards(requests) == expected


@pytest.mark.parametrize(
    ("allocated", "expected"),
    [([{RATIO: 12}], 0.12), ([{CORE: 50, RATIO: 25}] * 2, 1), ([{RATIO: 0}], 0.01), ([], 1)],
)
def test_bytes_of_memory_count_as_the_share_that_the_scheduler_allocated(allocated, expected):
    entries = [{"minor": minor, "resources": share | {MEMORY: "10Gi"}} for minor, share in enumerate(allocated)]
    annotations = {DEVICE_ALLOCATED: json.dumps({"gpu": entries})}
    assert cards({MEMORY: "10Gi"}, node="n", annotations=annotations) == expected


def rule(operator, *values, key=GPU_MODEL):
    return {"key": key, "operator": operator, "values": list(values)}


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([[rule("In", "H100")]], "H100"),
        ([[rule("In", "H100"), rule("In", "a", key="zone")], [rule("In", "H100")]], "H100"),
        ([[rule("In", "H100", "A100"), rule("NotIn", "A100")]], "H100"),
        ([[rule("In", "H100")], []], "H100"),
        ([[rule("In", "H100", "A100")]], ""),
        ([[rule("In", "H100")], [rule("In", "A100")]], ""),
        ([[rule("In", "H100")], [rule("In", "a", key="zone")]], ""),
        ([[rule("NotIn", "A100")]], ""),
        ([], ""),
    ],
)
def test_a_required_affinity_gives_the_model_if_it_allows_only_one(terms, expected):
    required = {"nodeSelectorTerms": [{"matchExpressions": rules} for rules in terms]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    waiting = POD.read(pod("p", requests={GPU: 1}, spec={"affinity": affinity}))
    assert model_of(waiting, {}) == expected
    added = load([]).pod(waiting).request.containers.keys() - {GPU}
    assert added == ({f"gpu-model/{expected}"} if expected else set())


def test_gpu_model_runs_last_unless_it_is_named():
    class Seen(Decorator):
        def decorate_node(self, node):
            seen.append("gpu-model/A100" in node.allocatable)
            return node

    seen = []
    for factories in ({"seen": Seen}, {"gpu-model": GpuModel, "seen": Seen}):
        assert "gpu-model/A100" in Decorators(factories).node(NODE.read(NODES[0])).allocatable
    assert seen == [False, True]


@st.composite
def gpu_clusters(draw):
    """A cluster with budgets and with more GPU pods, and the cards that each of those holds."""
    manifests, options = draw(clusters())
    manifests = [*(one for one in manifests if one["kind"] != "Pod"), *NODES, quota("orphan", parent="gone", max=4)]
    names, held = [], []
    for manifest in (one for one in manifests if one["kind"] == "ElasticQuota"):
        names.append(manifest["metadata"]["name"])
        budgets = draw(st.dictionaries(st.sampled_from((*MODELS, "L4")), st.integers(0, 4)))
        manifest["metadata"].setdefault("annotations", {})[BUDGETS] = json.dumps(budgets)
    for index in range(draw(st.integers(0, 10))):
        requests, count = draw(st.sampled_from([({GPU: 2}, 2), ({SHARE: 50}, 0.5), ({MEMORY: "1Gi"}, 1), ({}, 0)]))
        owner, where = draw(st.sampled_from([None, *names])), draw(st.sampled_from([None, "n", *MODELS]))
        spec = {"nodeSelector": draw(st.sampled_from([{}, {GPU_MODEL: "H100"}]))}
        placed = {"quota": owner, "node": where, "preemptible": draw(st.booleans())}
        manifests.append(pod(f"p{index}", requests={"cpu": 1} | requests, spec=spec, **placed))
        if where and count:
            held.append((owner, where if where in MODELS else "", count * UNIT))
    return manifests, options, held


def computed(manifests, options):
    state, pods, nodes = state_of(*manifests, **options), read(POD, manifests), read(NODE, manifests)
    decorated = load([]).compute(read(ELASTIC_QUOTA, manifests), pods, nodes, state.config, NOW)
    return state, decorated, gpus_by_key(pods, nodes, state.config, NOW)


@quick
@given(gpu_clusters())
def test_each_card_is_counted_once_in_its_quota_and_in_every_ancestor(cluster):
    manifests, options, held = cluster
    state, decorated, by_key = computed(manifests, options)
    accounts, totals = quota_accounts(state, subtree_gpus(state, by_key), decorated), cluster_account(state, by_key)

    def matches(account, includes):
        expected = {
            model: sum(n for owner, on, n in held if on == model and includes(owner)) for model in (*MODELS, "")
        }
        return {row.model: row.held for row in account if row.held} == {k: n for k, n in expected.items() if n}

    for name in state.statuses.keys() - BUILT_IN:
        account = accounts.get(name, [])
        assert matches(account, lambda owner, name=name: owner and name in state.tree.lineage(owner))
        budgets = json.loads(state.tree.quotas[name].spec.annotations[BUDGETS])
        assert {row.model: row.budget / UNIT for row in account if row.budget is not None} == budgets
    assert matches(totals.total, lambda owner: True)
    assert matches(totals.outside_quotas, lambda owner: owner is None)


@quick
@given(gpu_clusters())
def test_the_state_from_the_accounts_sums_equals_that_of_decorated_objects(cluster):
    state, decorated, by_key = computed(*cluster[:2])
    capped = {name: record for name, record in decorated.tree.quotas.items() if record.caps}
    demand = [with_models(sums, by_key.get(sums.key, GpuSums())) for sums in state.demand]
    derived = with_budgets(state, capped, subtree_gpus(state, by_key), demand)
    assert not changes_runtimes(state)
    assert (derived.statuses, derived.tree) == (decorated.statuses, decorated.tree)
    assert (derived.demand, derived.capped) == (decorated.demand, decorated.capped)
