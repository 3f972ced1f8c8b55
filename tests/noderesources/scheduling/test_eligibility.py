import pytest
from msgspec.structs import replace

from noderesources.engine.scheduling.simulation import NodeSimulation
from tests.noderesources.scheduling.scene import GPU, causes, cluster, node, placed, pod, profiles, requiring

POOLS = [
    node("a", labels={"pool": "red", "generation": "4"}),
    node("b", labels={"pool": "green", "generation": "6", "spot": ""}),
    node("c", labels={"generation": "new"}),
]


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([[("pool", "In", "red", "green")]], "ab"),
        ([[("pool", "NotIn", "red")]], "bc"),
        ([[("spot", "Exists")]], "b"),
        ([[("spot", "DoesNotExist"), ("pool", "Exists")]], "a"),
        ([[("generation", "Gt", "4")]], "b"),
        ([[("generation", "Lt", "7")]], "ab"),
        ([[("generation", "Gt", "four")], [("pool", "In", "red")]], "a"),
        ([[("metadata.name", "In", "c")], [("spot", "Exists")]], "bc"),
        ([[("metadata.name", "NotIn", "c")]], "ab"),
        ([[("metadata.name", "In", "a"), ("metadata.name", "In", "b")]], ""),
        ([[]], ""),
        ([], ""),
    ],
)
def test_node_affinity(terms, expected):
    simulation, replica = cluster(POOLS), pod(affinity=requiring(*terms))
    assert simulation.eligible_nodes(replica) == list(expected)
    assert simulation.diagnose(replica).filters[-1].remaining == len(expected)


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        ({"key": "team", "value": "ml"}, True),
        ({"key": "team", "value": "db"}, False),
        ({"key": "team", "operator": "Exists", "effect": "NoSchedule"}, True),
        ({"key": "team", "operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"operator": "Exists"}, True),
    ],
)
def test_tolerations(toleration, tolerated):
    simulation = cluster([node("a", taints=["team=ml:NoSchedule", "soft=:PreferNoSchedule"])])
    assert simulation.fits(pod(tolerations=[toleration]), "a") == tolerated


def test_the_record_leaves_out_the_default_tolerations_but_they_still_apply():
    default = {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"}
    replica = pod(tolerations=[default | {"tolerationSeconds": 300}])
    nodes = [
        node(effect, taints=[f"node.kubernetes.io/unreachable=:{effect}"]) for effect in ("NoExecute", "NoSchedule")
    ]
    assert replica.tolerations == ()
    assert cluster(nodes).eligible_nodes(replica) == ["NoExecute"]


def test_a_node_counts_at_the_first_filter_that_rejects_it():
    nodes = [node("a", cordoned=True, taints=["x=y:NoSchedule"]), node("b", taints=["team=ml:NoSchedule"]), *POOLS[2:]]
    diagnosis = cluster(nodes).diagnose(pod(nodeSelector={"generation": "5"}))
    assert [(step.code, step.remaining, step.message) for step in diagnosis.filters if step.rejected] == [
        ("cordoned", 2, "1 node is cordoned: a."),
        ("taint", 1, "1 node has the taint team=ml:NoSchedule, which the pod does not tolerate."),
        (
            "selector",
            0,
            "No node has the label generation=5, which the pod's node selector asks for. "
            "The values that nodes have are new.",
        ),
    ]
    assert not diagnosis.never_fits


def test_a_pod_that_names_its_node_is_not_told_about_the_others():
    simulation = cluster([node("a", cordoned=True), node("b", {"cpu": 1})])
    assert list(causes(simulation, pod({"cpu": 2}, affinity=requiring([("metadata.name", "In", "b")])))) == [
        "selector",
        "resources",
    ]
    assert causes(simulation, pod(affinity=requiring([("metadata.name", "In", "z")]))) == {
        "selector": "The pod's node affinity allows only the node z. The cluster has no such node."
    }


def test_a_diagnosis_of_some_nodes():
    diagnosis = cluster([node("a", cordoned=True), node("b", {"cpu": 1}), node("c")]).diagnose(pod({"cpu": 2}), ["b"])
    assert (diagnosis.nodes, [(step.code, step.rejected) for step in diagnosis.filters]) == (1, [("resources", 1)])


def test_a_cordon_is_tolerated_or_lifted():
    simulation = cluster([node("a", cordoned=True)], [pod({"cpu": 6}, name="old", on="a")])
    assert simulation.fits(pod(tolerations=[{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]), "a")
    lifted = simulation.snapshot.with_nodes([replace(simulation.snapshot.infos["a"].node, cordoned=False)])
    assert placed(NodeSimulation(lifted), pod({"cpu": 1})) == ["a", "a"]
    assert placed(simulation, pod({"cpu": 1})) == []


def test_untolerated_taints_are_those_of_nodes_that_the_pod_selects():
    red = {"pool": "red"}
    nodes = [
        node("a", labels=red, taints=["team=ml:NoSchedule"]),
        node("b", labels=red, taints=["team=ml:NoSchedule", "old=yes:NoExecute"]),
        node("c", taints=["team=db:NoSchedule"]),
    ]
    taints = cluster(nodes).untolerated_taints(pod(nodeSelector=red))
    assert [(str(taint), names) for taint, names in taints.items()] == [
        ("team=ml:NoSchedule", ["a", "b"]),
        ("old=yes:NoExecute", ["b"]),
    ]


def test_the_profile_adds_an_affinity():
    under = profiles(NodeAffinity={"addedAffinity": requiring([("pool", "In", "red")])["nodeAffinity"]})
    simulation = cluster(POOLS, under=under)
    assert simulation.eligible_nodes(pod()) == ["a"]
    assert "that the scheduler's profile adds to every pod: pool=red." in causes(simulation, pod())["selector"]
    assert simulation.eligible_nodes(pod(schedulerName="default-scheduler")) == ["a", "b", "c"]


def test_a_disabled_plugin_rejects_nothing():
    disabled = [{"name": name} for name in ("TaintToleration", "NodeResourcesFit")]
    simulation = cluster([node("a", taints=["x=y:NoSchedule"])], under=profiles({"filter": {"disabled": disabled}}))
    assert placed(simulation, pod({"cpu": 100}), most=2) == ["a", "a"]


@pytest.mark.parametrize(
    ("closed", "spec", "code", "message"),
    [
        (
            {"taints": ["gpu=yes:NoSchedule"]},
            {"nodeSelector": {"pool": "gpu"}},
            "taint",
            "2 nodes match the pod's node selector and affinity, but they have the taint gpu=yes:NoSchedule, "
            "which the pod does not tolerate.",
        ),
        (
            {"cordoned": True},
            {},
            "cordoned",
            "2 nodes are large enough for the pod's request, but they are cordoned: g1, g2.",
        ),
    ],
)
def test_the_main_cause_is_what_closes_the_nodes_that_are_meant_for_the_pod(closed, spec, code, message):
    gpu_nodes = [node(name, {GPU: 8}, labels={"pool": "gpu"}, **closed) for name in ("g1", "g2")]
    diagnosis = cluster([*POOLS, node("db", taints=["team=db:NoSchedule"]), *gpu_nodes]).diagnose(pod({GPU: 1}, **spec))
    assert [(step.code, step.message) for step in diagnosis.filters if step.main] == [(code, message)]
    assert not diagnosis.never_fits
    assert not any("never" in step.message for step in diagnosis.filters)
