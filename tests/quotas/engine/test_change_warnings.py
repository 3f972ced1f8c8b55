import pytest

from koordui.core.nodes import NODE
from koordui.core.pods import POD
from quotas.engine import records
from quotas.engine.assessment import harms_and_warnings
from quotas.engine.plan import plan_change
from quotas.engine.status import compute_from
from tests import builders
from tests.quotas.engine.changes import NO_PODS, PLAIN, ROOMY, group, leaf, stored
from tests.quotas.engine.worlds import preview

TREE = stored({"dept": group(cpu=10), "team": leaf("dept"), "solo": leaf()})
NODES = [NODE.read(builders.node("n", allocatable={"cpu": 50, "memory": "1Gi"}))]
PODS = [
    POD.read(builders.pod("web", namespace="shop", requests=1)),
    POD.read(builders.pod("train", quota="gpus", requests={"nvidia.com/gpu": 1})),
]


def advice(change, quotas=TREE):
    plan = plan_change(quotas, change, NO_PODS, PLAIN)
    return harms_and_warnings(plan, preview(compute_from(quotas, PODS, NODES, PLAIN, 0), plan.quotas, lambda *_: PODS))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"team": leaf("dept", cpu=1)}, []),
        ({"team": leaf("dept", max=ROOMY | {"cpu": 101})}, [("max_above_parent", "team", "max.cpu")]),
        ({"dept": group(max=ROOMY | {"cpu": 99}, cpu=10)}, [("max_above_parent", "team", "max.cpu")]),
        ({"solo": leaf(cpu=41)}, [("min_above_cluster", "solo", "min.cpu")]),
        ({"solo": leaf(namespaces=["shop"])}, [("captures_namespace", "solo", "namespaces")]),
        ({"gpus": leaf()}, [("uncapped_gpu", "gpus", "max.nvidia.com/gpu")]),
        (
            {"solo": leaf(annotations={records.SHARED_WEIGHT: '{"cpu": 1}'})},
            [("no_shared_weight", "solo", "shared_weight.memory")],
        ),
        ({"solo": leaf(max={"memory": "500m"})}, [("suspicious_quantity", "solo", "max.memory")]),
        ({"solo": leaf(labels={records.ALLOW_LENT: "no"})}, [("suspicious_label", "solo", "allow_lent")]),
        ({"solo": leaf(labels={records.ALLOW_FORCE_UPDATE: "true"})}, [("forced", "solo", "min")]),
    ],
)
def test_warnings(change, expected):
    assert [(problem.code, problem.object, problem.field) for problem in advice(change).warnings] == expected


def test_a_min_that_dips_between_steps_is_announced():
    org = {"org": group(cpu=4), "east": group("org", cpu=4), "west": group("org", cpu=0), "team": leaf("east", cpu=4)}
    change = {"east": group("org", cpu=0), "west": group("org", cpu=4), "team": leaf("west", cpu=4)}
    assert [(problem.code, problem.object) for problem in advice(change, stored(org)).warnings] == [
        ("min_dips", "team")
    ]
