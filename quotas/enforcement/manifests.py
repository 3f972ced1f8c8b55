"""The MutatingAdmissionPolicy that gates pods, its binding, and the patches that release a pod."""

from collections.abc import Collection
from typing import Any

import msgspec

from koordui.core.pods import QUOTA_LABEL, REPLACE_RESOURCES, Pod
from koordui.db.bulk import batches
from noderesources.engine.cards import CARD_NAMES
from quotas.engine.enforcement import BUDGET_GATE, EXEMPT_NAMESPACES, NARROWED_LABEL, POLICY_NAME, BudgetedKeys, Keys

BINDING_SPEC = {"policyName": POLICY_NAME}
_NAMES_PER_EXPRESSION = 1000
"""A CEL expression may have 100,000 characters."""
_LONGEST_NAME = 63
"""Of a namespace, and of a label's value. No pod can refer to a longer name."""
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

Json = dict[str, Any]


def _cel(value: object) -> str:
    """CEL reads JSON's strings, lists and maps, with the same escapes."""
    return msgspec.json.encode(value).decode()


def _membership(name: str, subject: str, members: Collection[str]) -> dict[str, str]:
    """The variable `name`, which says whether `subject` is one of the members, and the variables that it needs."""
    parts = batches(sorted(member for member in members if len(member) <= _LONGEST_NAME), _NAMES_PER_EXPRESSION)
    tests = {f"{name}{index}": f"{subject} in {_cel(part)}" for index, part in enumerate(parts)}
    return tests | {name: " || ".join(f"variables.{test}" for test in tests) or "false"}


def _matching(name: str, keys: Keys) -> dict[str, str]:
    listed = f"variables.quota == '' ? variables.{name}Namespace : variables.{name}Label"
    return {
        **_membership(f"{name}Label", "variables.quota", keys.labels),
        **_membership(f"{name}Namespace", "request.namespace", keys.namespaces),
        name: f"!({listed})" if keys.inverted else listed,
    }


def _variables(keys: BudgetedKeys) -> dict[str, str]:
    """The API server evaluates a variable only when it is needed."""
    asks = " || ".join(
        f"c.?resources.?{part}.orValue({{}}).exists(n, n in variables.gpuNames && c.resources.{part}[n] != '0')"
        for part in ("requests", "limits")
    )
    return {
        "gpuNames": _cel(sorted(CARD_NAMES)),
        "containers": "object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])",
        "replacements": f"object.metadata.?annotations[?{_cel(REPLACE_RESOURCES)}].orValue('')",
        "asksForGpu": f"variables.containers.exists(c, {asks})"
        " || variables.gpuNames.exists(name, variables.replacements.contains(name))",
        "quota": f"object.metadata.?labels[?{_cel(QUOTA_LABEL)}].orValue('')",
        **_matching("budgeted", keys.gpu_pods),
        **_matching("capped", keys.all_pods),
        "hasNode": "object.spec.?nodeName.orValue('') != ''",
        "needsGate": f"!variables.hasNode && !(request.namespace in {_cel(sorted(EXEMPT_NAMESPACES))})"
        " && (variables.capped || variables.asksForGpu && variables.budgeted)",
        "gates": "object.spec.?schedulingGates.orValue([])",
        "position": f"variables.gates.map(gate, gate.name).indexOf({_cel(BUDGET_GATE)})",
    }


def _mutation() -> str:
    # The gate is a plain map. Kubernetes 1.34 panics on a list of typed objects, whatever the failure policy says.
    gate = _cel({"name": BUDGET_GATE})
    return f"""(
  // A pod with a node must have no gate, and a webhook can give it one after the first invocation.
  variables.position >= 0 && variables.hasNode
    ? [JSONPatch{{op: 'remove', path: '/spec/schedulingGates/' + string(variables.position)}}]
  : variables.position >= 0 || !variables.needsGate
    ? []
  : size(variables.gates) == 0
    ? [JSONPatch{{op: 'add', path: '/spec/schedulingGates', value: [{gate}]}}]
    : [JSONPatch{{op: 'add', path: '/spec/schedulingGates/-', value: {gate}}}]
) + (
  // A copy of a released pod has not been given any budget.
  object.metadata.?labels[?{_cel(NARROWED_LABEL)}].hasValue()
    ? [JSONPatch{{op: 'remove', path: '/metadata/labels/' + jsonpatch.escapeKey({_cel(NARROWED_LABEL)})}}]
    : []
)"""


def policy_spec(keys: BudgetedKeys) -> Json:
    """It spells out every default, so that it equals the spec which the API server stores."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"], "scope": "*"}
    return {
        "matchConstraints": {
            "resourceRules": [rule],
            "matchPolicy": "Equivalent",
            "namespaceSelector": {},
            "objectSelector": {},
        },
        # There are no matchConditions: a policy that did not match is not invoked again after a webhook adds a label.
        "reinvocationPolicy": "IfNeeded",
        "failurePolicy": "Ignore",
        "variables": [{"name": name, "expression": expression} for name, expression in _variables(keys).items()],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": _mutation()}}],
    }


# These are strategic merge patches. A UID cannot change, so the API server refuses them for another pod of that name.


def narrowing_patch(before: Pod, after: Pod) -> Json:
    """The API server accepts only additions to a gated pod's node selection, so this cannot undo anyone's edit."""
    labels, selector = after.labels.items() - before.labels.items(), after.node_selector.items()
    spec: Json = {"nodeSelector": dict(added)} if (added := selector - before.node_selector.items()) else {}
    if after.node_affinity != before.node_affinity:
        spec["affinity"] = {"nodeAffinity": {_REQUIRED: msgspec.to_builtins(after.node_affinity)}}
    return {"metadata": {"uid": before.uid, "labels": dict(labels)}, "spec": spec}


def lifting_patch(uid: str) -> Json:
    """It leaves other gates alone, and does nothing to a pod that no longer has koordui's."""
    return {"metadata": {"uid": uid}, "spec": {"schedulingGates": [{"$patch": "delete", "name": BUDGET_GATE}]}}
