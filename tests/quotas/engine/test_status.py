from copy import deepcopy
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from koordui.core.capabilities import KNOWN_RELEASES
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE, RESERVATION
from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from koordui.core.resources import format_resources, parse_resources, total
from quotas.engine import records
from quotas.engine.demand import demand_of, node_share, sum_demand
from quotas.engine.profiles import with_profiles
from quotas.engine.records import DEFAULT, ELASTIC_QUOTA, QUOTA_PROFILE, ROOT, SYSTEM, TREE_ID
from quotas.engine.shares import divide
from quotas.engine.status import compute, compute_in, with_changes, with_demand
from tests.builders import node, pod, quota
from tests.quotas.engine.worlds import GPU, NOW, clusters, quick, read, runtimes, state_of, uneven_cluster


def test_spare_capacity_is_shared_by_weight():
    table = {"a": (10, 5, 1), "b": (15, 20, 60), "c": (20, 40, 50), "d": (15, 70, 80)}
    quotas = [quota(name, min=low, max=100, weight=weight) for name, (low, _, weight) in table.items()]
    pods = [pod(name, quota=name, requests=request) for name, (_, request, _) in table.items()]
    assert runtimes(state_of(*quotas, *pods)) == {"a": "5", "b": "20", "c": "35385m", "d": "39615m"}


@pytest.mark.parametrize(
    ("version", "cards", "expected"), [("v1.8", 1, "000"), ("v1.8", 2, "111"), ("main", 1, "100"), ("main", 10, "433")]
)
def test_rounding_follows_the_version(version, cards, expected):
    quotas = [quota(name, max={GPU: 10}) for name in "cba"]
    pods = [pod(name, quota=name, requests={GPU: 10}) for name in "abc"]
    state = state_of(*quotas, *pods, cluster={GPU: cards}, version=version)
    assert "".join(runtimes(state, GPU).values()) == expected


def test_mins_scale_down_when_the_cluster_is_short():
    pods = [pod(name, quota=name, requests=100) for name in "ab"]
    state = state_of(quota("a", min=50, max=100), quota("b", min=100, max=100), *pods)
    assert format_resources(state.statuses["a"].scaled_min) == {"cpu": "33333m"}
    assert runtimes(state) == {"a": "33334m", "b": "66667m"}


def test_the_default_quota_competes_for_a_share_that_it_does_not_keep():
    def size(number):
        return {"cpu": number, "memory": f"{number}Gi"}

    quotas = [quota(name, min=size(10), max=size(100)) for name in "ab"]
    pods = [pod(name, quota=name, requests=size(90)) for name in "ab"]
    state = state_of(*quotas, *pods, pod("stray", requests=size(20), node="n"), cluster=size(100))
    assert format_resources(state.statuses["a"].runtime) == {"cpu": "40090m", "memory": "30Gi"}
    assert state.statuses[DEFAULT].runtime == {}


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (("web", "listed"), ("listed", "label")),
        (("web", "gone"), (DEFAULT, "unknown_label")),
        (("web", ""), ("web", "namespace_name")),
        (("dev", ""), ("listed", "namespace_list")),
        (("listed", ""), (DEFAULT, "unmatched")),
    ],
)
def test_a_pod_lands_by_the_first_rule_that_matches(group, expected):
    placement = state_of(quota("web", namespace="web"), quota("listed", namespaces=["web", "dev"])).tree.place(group)
    assert (placement.quota, placement.rule) == expected


def test_only_the_label_places_a_pod_without_the_default_quota():
    assert state_of(quota("web", namespace="web"), DisableDefaultQuota=True).tree.place(("web", "")).quota is None


def test_a_malformed_tree_is_listed_whole_without_runtimes():
    state = state_of(
        quota("a", parent="b", max=5),
        quota("b", parent="a", max=5),
        quota("own", parent="own", max=5),
        quota("orphan", parent="gone", max=5),
        quota("twin", namespace="y", max=2),
        quota("twin", namespace="x", max=1),
        pod("p", quota="b", requests=3),
        pod("q", quota="twin", requests=3),
    )
    assert state.tree.depths == {ROOT: 0, DEFAULT: 1, SYSTEM: 1, "twin": 1, "a": 1, "b": 2, "orphan": 1, "own": 1}
    assert state.tree.detached == {"a", "b", "orphan", "own"}
    assert runtimes(state) == {"twin": "1"}


def test_a_very_deep_chain_is_computed():
    chain = [quota(f"q{level}", parent=f"q{level - 1}" if level else None, max=9) for level in range(5000)]
    state = state_of(*chain, pod("p", quota="q4999", requests=4))
    assert (state.tree.depths["q4999"], runtimes(state)["q4999"]) == (5000, "4")


def test_a_terminating_pod_stops_counting_after_its_grace_period():
    manifest = pod("p", requests=1, node="n")
    manifest["metadata"] |= {"deletionTimestamp": "2027-01-15T08:00:00Z", "deletionGracePeriodSeconds": 30}
    pods, config = [POD.read(manifest)], KoordinatorConfig(ignore_terminating_pod=True)
    assert [len(sum_demand(pods, config, NOW + delay)) for delay in (30, 31)] == [1, 0]


def test_a_reservation_comes_off_a_nodes_share():
    annotations = {RESERVATION: '{"resources": {"cpu": "1", "memory": "9Gi"}, "reservedCPUs": "0-3"}'}
    share = node_share(NODE.read(node("n", allocatable={"cpu": 16, "memory": "8Gi"}, annotations=annotations)))
    assert share == parse_resources(
        {"cpu": 12, "memory": 0, "kubernetes.io/batch-cpu": 0, "kubernetes.io/batch-memory": 0}
    )


def test_a_profile_gives_its_nodes_to_a_tree_of_their_own():
    spec = {"quotaName": "pool", "nodeSelector": {"matchLabels": {"pool": "a"}}, "resourceRatio": "0.5"}
    profile = QUOTA_PROFILE.read({"metadata": {"name": "p", "labels": {records.TREE_ID: "t"}}, "spec": spec})
    nodes = read(NODE, [node("a", allocatable=40, labels={"pool": "a"}), node("b", allocatable=60)])
    quotas = read(
        ELASTIC_QUOTA, [quota("in", parent="pool", max=99, labels={records.TREE_ID: "t"}), quota("out", max=99)]
    )
    config = KoordinatorConfig(multi_quota_tree=True)
    demand = sum_demand([POD.read(pod(name, quota=name, requests=99)) for name in ("in", "out")], config, NOW)
    state = compute(with_profiles(quotas, [profile], nodes), demand, parse_resources({"cpu": 100}), config)
    assert runtimes(state) == {"out": "80", "pool": "20", "in": "20"}


@quick
@given(clusters())
def test_runtime_stays_within_max(cluster):
    manifests, options = cluster
    for status in state_of(*manifests, **options).statuses.values():
        assert all(0 <= amount <= status.quota.max[name] for name, amount in status.runtime.items())


@quick
@given(clusters(), st.randoms(use_true_random=False))
def test_the_order_of_objects_never_matters(cluster, random):
    manifests, options = cluster
    one, other = state_of(*manifests, **options), state_of(*random.sample(manifests, len(manifests)), **options)
    assert list(one.statuses.items()) == list(other.statuses.items())


@quick
@given(st.integers(0, 500), st.lists(st.tuples(st.integers(0, 99), st.integers(1, 10**12)), min_size=1, max_size=9))
def test_largest_remainder_rounding_conserves_the_pool(pool, siblings):
    wants, weights = map(list, zip(*siblings, strict=True))
    shares = divide(pool, wants, [0] * len(wants), weights, [True] * len(wants), exact=True)
    assert sum(shares) == min(pool, sum(wants))


@quick
@given(clusters(), st.data())
def test_recomputing_only_what_changes_gives_the_same_statuses(cluster, data):
    manifests, options = cluster
    options |= {"ElasticQuotaGuaranteeUsage": data.draw(st.booleans())}
    state = state_of(*manifests, **options)
    untouched = deepcopy(state.statuses)
    old = state.tree.quotas[data.draw(st.sampled_from([name for name in state.tree.quotas if name.startswith("q")]))]
    rise = {"cpu": data.draw(st.integers(0, 9)) * UNIT}
    edits = {old.name: replace(old, min=total((old.min, rise)), max=total((old.max, rise)))}
    pods = read(POD, manifests)
    gone = data.draw(st.integers(0, len(pods)))
    new = POD.read(pod("new", requests=3, quota=data.draw(st.sampled_from([None, old.name])), node="n"))
    added = [demand_of(new, 2, state.config), *(demand_of(leaving, -1, state.config) for leaving in pods[:gone])]

    demand = sum_demand([new, new, *pods[gone:]], state.config, NOW)
    expected = compute((state.tree.quotas | edits).values(), demand, state.total, state.config)

    def amounts(status):
        return [
            {name: amount for name, amount in value.items() if amount} if isinstance(value, dict) else value
            for value in astuple(status)
        ]

    changed = with_changes(state, edits, added)
    assert list(map(amounts, changed.statuses.values())) == list(map(amounts, expected.statuses.values()))
    assert {sums.key: sums.pods for sums in changed.demand} == {sums.key: sums.pods for sums in demand}
    assert state.statuses == untouched


@pytest.mark.parametrize("seed", range(150))
def test_a_state_that_follows_changing_pods_equals_one_that_is_computed_afresh(seed):
    random = Random(seed)
    manifests, options = uneven_cluster(random)
    manifests += [
        quota("lost", parent="missing", max=9),
        quota("tree", max=9, labels={TREE_ID: "t"}),
        *(pod(name, requests=5, quota=name, node="n") for name in ("lost", "tree", ROOT)),
    ]
    options |= {"version": random.choice(list(KNOWN_RELEASES)), "MultiQuotaTree": random.random() < 0.5}
    state, pods = state_of(*manifests, **options), read(POD, manifests)
    for _ in range(5):
        untouched, known = deepcopy(state.statuses), {sums.key: sums for sums in state.demand}
        fresh = sum_demand([one for one in pods if random.random() < 0.8], state.config, NOW)
        demand = [known[sums.key] if known.get(sums.key) == sums else sums for sums in fresh]
        cluster = state.total | {"cpu": random.choice([20, 90]) * UNIT}
        followed = compute_in(state.tree, demand, cluster, state.config, state)
        assert repr(followed) == repr(compute_in(state.tree, demand, cluster, state.config, None))
        assert state.statuses == untouched
        state = followed


def test_only_the_quotas_above_a_changed_pod_are_summed_again():
    state = state_of(
        *(quota(name, is_parent=True, min=10, max=20) for name in "ab"),
        *(quota(f"{name}1", parent=name, max=20) for name in "ab"),
        *(pod(name, requests=1, quota=f"{name}1") for name in "ab"),
    )
    demand = with_demand(state.demand, [demand_of(POD.read(pod("new", requests=1, quota="a1")), 1, state.config)])
    followed = compute_in(state.tree, demand, state.total, state.config, state)
    assert followed.statuses["b1"] is state.statuses["b1"]
    assert runtimes(followed)["a1"] == "2"
