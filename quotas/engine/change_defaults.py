"""What a submitted spec becomes before it is stored."""

import msgspec
from msgspec.structs import replace

from koordui.core.quantity import format_quantity, parse_quantity
from koordui.core.resources import Quantities
from quotas.engine.records import PARENT, ROOT, SHARED_WEIGHT, TREE_ID, Quota, Spec, quota_from
from quotas.engine.rules_topology import Topology


def normalized(spec: Spec) -> Spec:
    """The schema takes a 64-bit integer or a string without spaces, and nothing else."""

    def clean(quantities: Quantities) -> Quantities:
        return {
            key: value if isinstance(value, int) and abs(value) < 2**63 else str(value).strip()
            for key, value in quantities.items()
        }

    return replace(spec, min=clean(spec.min), max=clean(spec.max))


def with_defaults(topology: Topology, quota: Quota) -> Quota:
    """A new quota as the mutating webhook stores it: with a parent, that parent's tree, and a weight for each max.

    The webhook also respells quantities, ``2048Mi`` as ``2Gi``. It leaves this result exactly as it is.
    """
    spec = replace(quota.spec, min=_canonical(quota.spec.min), max=_canonical(quota.spec.max))
    if quota.name == ROOT:
        return quota_from(ROOT, spec)
    labels, annotations = spec.labels | {PARENT: quota.parent}, dict(spec.annotations)
    parent = topology.parent_of(quota)
    if parent and parent.tree and not quota.tree:
        labels[TREE_ID] = parent.tree
    complete = annotations.get(SHARED_WEIGHT) and quota.shared_weight.keys() == spec.max.keys()
    if not complete and SHARED_WEIGHT not in quota.malformed:
        given = {key: format_quantity(weight, key) for key, weight in quota.shared_weight.items() if key in spec.max}
        annotations[SHARED_WEIGHT] = msgspec.json.encode(spec.max | given, order="sorted").decode()
    return quota_from(quota.name, replace(spec, labels=labels, annotations=annotations))


def _canonical(quantities: Quantities) -> Quantities:
    """A binary suffix stays binary, and any other spelling becomes decimal."""
    return {
        key: format_quantity(parse_quantity(value), key if str(value).endswith("i") else "")
        for key, value in quantities.items()
    }
