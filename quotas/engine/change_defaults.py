"""What a submitted spec becomes before it is stored."""

import msgspec
from msgspec.structs import replace

from koordui.core.resources import Quantities, parse_list, spell_list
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
    """A new quota as the mutating webhook stores it: with a parent, that parent's tree, and a weight for each max."""
    if quota.name == ROOT:
        return quota
    labels, annotations = quota.spec.labels | {PARENT: quota.parent}, dict(quota.spec.annotations)
    parent = topology.parent_of(quota)
    if parent and parent.tree and not quota.tree:
        labels[TREE_ID] = parent.tree
    complete = annotations.get(SHARED_WEIGHT) and quota.shared_weight.keys() == quota.spec.max.keys()
    if not complete and SHARED_WEIGHT not in quota.malformed:
        weights = {key: quota.shared_weight.get(key, amount) for key, amount in parse_list(quota.spec.max).items()}
        annotations[SHARED_WEIGHT] = msgspec.json.encode(spell_list(weights)).decode()
    return quota_from(quota.name, replace(quota.spec, labels=labels, annotations=annotations))
