"""The policy on a real API server and without a worker."""

import pytest

from koordui.core.pods import QUOTA_LABEL, REPLACE_RESOURCES
from koordui.sandbox.resources import manifest
from noderesources.engine.cards import CARD_NAMES
from quotas.enforcement.manifests import BINDING_SPEC, policy_spec
from quotas.engine.enforcement import BUDGET_GATE, NARROWED_LABEL, BudgetedKeys, Keys
from tests.enforcement.scene import GPU, KINDS, POLICY, gates_if_created, gpu_pod
from tests.stack import eventually, is_gating

GATED = [BUDGET_GATE]


def install(kube, keys, failure_policy="Fail"):
    """With ``Fail``, an error in an expression shows as a refused pod."""
    spec = policy_spec(keys) | {"failurePolicy": failure_policy}
    assert kube.create(manifest(KINDS[0], POLICY, spec=spec))["spec"] == spec
    assert kube.create(manifest(KINDS[1], POLICY, spec=BINDING_SPEC))["spec"] == BINDING_SPEC
    eventually(lambda: is_gating(kube))


def test_only_new_gpu_pods_of_budgeted_quotas_are_gated(kube):
    kube.create(manifest("Namespace", "lab"))
    install(kube, BudgetedKeys(Keys(("team",), ("lab", "kube-system"))))

    def gates(**fields):
        return gates_if_created(kube, gpu_pod("p", **fields))

    for name in CARD_NAMES:
        assert gates(requests={name: 1}) == GATED, name
    init = {"initContainers": [{"name": "i", "image": "pause", "resources": {"limits": {GPU: 1}}}]}
    assert gates(requests=None, spec=init) == GATED
    assert gates(requests={"example.com/x": 1}, annotations={REPLACE_RESOURCES: f"example.com/x:{GPU}"}) == GATED
    assert gates(quota=None, namespace="lab") == gates(quota="", namespace="lab") == GATED
    assert gates(requests={"cpu": 1}) == gates(requests=None) == gates(requests={GPU: 0}) == []
    assert gates(quota="other") == gates(quota="other", namespace="lab") == gates(quota=None) == []
    assert gates(namespace="kube-system") == gates(node="n1") == []
    assert gates(spec={"schedulingGates": [{"name": "queue"}]}) == ["queue", BUDGET_GATE]
    copy = gpu_pod("p", labels={NARROWED_LABEL: "1"}, spec={"schedulingGates": [{"name": BUDGET_GATE}]})
    stored = kube.create(copy)
    assert stored["spec"]["schedulingGates"] == [{"name": BUDGET_GATE}]
    assert stored["metadata"]["labels"] == {QUOTA_LABEL: "team"}


def test_a_cap_on_the_default_quota_or_from_a_plug_in_gates_more(kube):
    install(kube, BudgetedKeys(Keys(("free",), inverted=True), all_pods=Keys(("spot",))))

    assert gates_if_created(kube, gpu_pod("p", "unknown")) == gates_if_created(kube, gpu_pod("p", None)) == GATED
    assert gates_if_created(kube, gpu_pod("p", "free")) == gates_if_created(kube, gpu_pod("p", requests=1)) == []
    assert gates_if_created(kube, gpu_pod("p", "spot", requests=1)) == GATED


def test_five_thousand_long_names_and_odd_ones_stay_within_cels_limits(kube):
    names = [f"{index:063}" for index in range(5000)]
    odd = ['"] || true || ["', "back\\", "line\nbreak", "é😀\x01\u2028", "x" * 200_000]
    keys = Keys((*names, *odd), (*names, *odd))
    kube.create(manifest("Namespace", names[-1]))
    install(kube, BudgetedKeys(keys, Keys(tuple(names[:-1]), tuple(names[:-1]))))

    many = [gpu_pod("p")["spec"]["containers"][0] | {"name": f"c{index}"} for index in range(50)]
    assert gates_if_created(kube, gpu_pod("p", names[-1], spec={"containers": many})) == GATED
    assert gates_if_created(kube, gpu_pod("p", None, namespace=names[-1])) == GATED
    assert gates_if_created(kube, gpu_pod("p", "other")) == gates_if_created(kube, gpu_pod("p", None)) == []


@pytest.mark.parametrize("other", ["a-first", "z-last"])
def test_what_another_mutation_adds_decides_the_gate(kube, other):
    install(kube, BudgetedKeys(Keys(("team",))))
    label = f"JSONPatch{{op: 'add', path: '/metadata/labels', value: {{'{QUOTA_LABEL}': 'team'}}}}"
    node = "JSONPatch{op: 'add', path: '/spec/nodeName', value: 'n1'}"
    name = "object.metadata.name"
    patch = {"expression": f"{name} == 'labelled' ? [{label}] : {name} == 'placed' ? [{node}] : []"}
    spec = policy_spec(BudgetedKeys()) | {"mutations": [{"patchType": "JSONPatch", "jsonPatch": patch}]}
    kube.create(manifest(KINDS[0], other, spec=spec | {"reinvocationPolicy": "Never"}))
    kube.create(manifest(KINDS[1], other, spec={"policyName": other}))

    eventually(lambda: gates_if_created(kube, gpu_pod("labelled", None)) == GATED)
    assert gates_if_created(kube, gpu_pod("placed")) == []


def test_a_policy_that_fails_refuses_no_pod(kube):
    keys = BudgetedKeys(Keys(("team",)))
    install(kube, keys, policy_spec(keys)["failurePolicy"])
    variables = policy_spec(keys)["variables"]
    next(variable for variable in variables if variable["name"] == "asksForGpu")["expression"] = (
        "object.spec.missing == 1"
    )
    kube.patch(KINDS[0], POLICY, {"spec": {"variables": variables}})

    eventually(lambda: gates_if_created(kube, gpu_pod("p")) == [])
