from collections import Counter

import pytest

from tests.noderesources.scheduling.scene import HOST, away, causes, cluster, near, node, placed, pod, spread, term

WEB = {"app": "web"}
ZONES = [
    node("a1", labels={"zone": "a"}),
    node("a2", labels={"zone": "a"}),
    node("b1", labels={"zone": "b"}),
    node("x"),
]


def web(name, on, **fields):
    return pod(name=name, on=on, **{"labels": WEB} | fields)


def test_a_full_zone_limits_the_others():
    simulation, replica = cluster(ZONES), pod({"cpu": 2}, labels=WEB, topologySpreadConstraints=[spread()])
    assert Counter(name[0] for name in placed(simulation, replica)) == {"a": 5, "b": 4}
    assert causes(simulation, replica)["spread"] == (
        "On 2 nodes, the pod would break its topology spread constraint: one zone may have at most 1 pod more than "
        "the one with the fewest, which has 4. 1 node lacks the label zone, which the pod's topology spread constraint "
        "needs."
    )


@pytest.mark.parametrize(
    ("constraint", "spec", "count"),
    [
        (spread(), {}, 1),
        (spread(skew=3), {}, 3),
        (spread(nodeTaintsPolicy="Honor"), {}, 10),
        (spread(nodeTaintsPolicy="Honor", minDomains=2), {}, 1),
        (spread(), {"nodeSelector": {"zone": "a"}}, 10),
        (spread(nodeAffinityPolicy="Ignore"), {"nodeSelector": {"zone": "a"}}, 1),
        (spread(whenUnsatisfiable="ScheduleAnyway"), {}, 10),
        (spread(labelSelector={}), {}, 10),
    ],
)
def test_which_zones_count(constraint, spec, count):
    simulation = cluster([ZONES[0], node("b1", labels={"zone": "b"}, taints=["x=y:NoSchedule"])])
    assert len(placed(simulation, pod(labels=WEB, topologySpreadConstraints=[constraint], **spec), most=10)) == count


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"labels": WEB | {"revision": "2"}}, True),
        ({"labels": WEB | {"revision": "1"}}, False),
        ({"labels": WEB | {"revision": "2"}, "namespace": "other"}, False),
        ({"labels": WEB | {"revision": "2"}, "meta": {"deletionTimestamp": "2027-01-15T07:00:00Z"}}, False),
    ],
)
def test_which_pods_count_for_spread(fields, counts):
    replica = pod(labels=WEB | {"revision": "2"}, topologySpreadConstraints=[spread(matchLabelKeys=["revision"])])
    assert cluster(ZONES, [web("old", "a1", **fields)]).fits(replica, "a2") != counts


def test_affinity_needs_one_pod_that_matches_every_term():
    pods = [
        web("one", "a1"),
        pod(name="two", on="a1", labels={"tier": "front"}),
        web("both", "b1", labels=WEB | {"tier": "front"}),
    ]
    tier = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"tier": "front"}}}
    simulation = cluster(ZONES, pods)
    assert simulation.feasible_nodes(pod(affinity=near(term("zone")))) == ["a1", "a2", "b1"]
    assert simulation.feasible_nodes(pod(affinity=near(term("zone"), tier))) == ["b1"]


def test_the_first_pod_of_a_group_that_selects_itself_may_go_anywhere():
    simulation, replica = cluster(ZONES), pod({"cpu": 4}, labels=WEB, affinity=near(term("zone")))
    assert "no pod that it selects runs" in causes(simulation, pod(affinity=near(term("zone"))))["pod_affinity"]
    assert simulation.feasible_nodes(replica) == ["a1", "a2", "b1"]
    assert sorted(placed(simulation, replica)) == ["a1", "a1", "a2", "a2"]


@pytest.mark.parametrize(
    ("scope", "selected"),
    [
        ({}, False),
        ({"namespaces": ["shop"]}, True),
        ({"namespaceSelector": {}}, True),
        ({"namespaceSelector": {"matchLabels": {"team": "sales"}}}, True),
        ({"namespaceSelector": {"matchLabels": {"team": "ml"}}}, False),
        ({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}}, True),
    ],
)
def test_the_namespaces_of_a_term(scope, selected):
    namespaces = {"shop": {"team": "sales"}}
    avoided = cluster(ZONES, [web("old", "a1", namespace="shop")], namespaces=namespaces)
    avoiding = cluster(ZONES, [pod(name="old", on="a1", affinity=away(term(**scope)))], namespaces=namespaces)
    assert avoided.fits(pod(affinity=away(term(**scope))), "a1") != selected
    assert avoiding.fits(pod(namespace="shop", labels=WEB), "a1") != selected


def test_anti_affinity_lets_nodes_without_the_label_by():
    replica = pod({"cpu": 4}, labels=WEB, affinity=away(term("zone")))
    assert sorted(name[0] for name in placed(cluster(ZONES), replica)) == ["a", "b", "x", "x"]


def test_mismatch_label_keys():
    avoid_others = away(term(HOST, mismatchLabelKeys=["tenant"]))
    pods = [web(tenant, name, labels=WEB | {"tenant": tenant}) for tenant, name in (("us", "a1"), ("them", "a2"))]
    assert cluster(ZONES[:2], pods).feasible_nodes(pod(labels={"tenant": "us"}, affinity=avoid_others)) == ["a1"]


def test_the_anti_affinity_of_other_pods_lasts_while_they_are_there():
    old, replica = pod(name="old", on="a1", affinity=away(term("zone"))), pod(labels=WEB)
    simulation = cluster(ZONES, [old])
    assert causes(simulation, replica) == {
        "pod_affinity": "2 nodes are in the same zone as another pod whose anti-affinity selects this pod."
    }
    checkpoint = simulation.checkpoint()
    simulation.evict(old)
    simulation.place_on(pod(affinity=away(term(HOST))), "x")
    assert simulation.feasible_nodes(replica) == ["a1", "a2", "b1"]
    simulation.rollback(checkpoint)
    assert simulation.feasible_nodes(replica) == ["b1", "x"]
