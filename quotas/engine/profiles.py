"""The quota that Koordinator's profile controller maintains for each ElasticQuotaProfile."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from koordui.core.nodes import Node
from koordui.core.quantity import format_quantity, step_of
from koordui.core.resources import Resources, total
from koordui.core.units import UNLIMITED
from quotas.engine import records
from quotas.engine.records import Observed, Quota, QuotaProfile, Spec, names_annotation, quota_from
from quotas.engine.shares import to_steps


def with_profiles(quotas: Iterable[Quota], profiles: Iterable[QuotaProfile], nodes: Sequence[Node]) -> list[Quota]:
    """The quotas once the controller has created or updated the top quota of each profile's tree."""
    result = {(quota.namespace, quota.name): quota for quota in quotas}
    for profile in sorted(profiles, key=lambda profile: (profile.namespace, profile.name)):
        key = profile.namespace, profile.quota_name
        name_is_taken = key not in result and any(name == profile.quota_name for _, name in result)
        if profile.quota_name and not name_is_taken and not (profile.node_selector and profile.node_selector.error()):
            result[key] = _profile_quota(profile, nodes, result.get(key))
    return list(result.values())


def tree_of(profile: QuotaProfile) -> str:
    """The id of the profile's tree. The controller derives one if the profile has none."""
    return profile.tree or str(_fnv1a(f"{profile.namespace}/{profile.name}"))


def _profile_quota(profile: QuotaProfile, nodes: Sequence[Node], stored: Quota | None) -> Quota:
    capacity = _capacity(profile, nodes)
    resources = _resources(profile)
    unlimited = format_quantity(UNLIMITED)
    weight = msgspec.json.encode(dict.fromkeys(resources, unlimited)).decode()
    # The webhook gives a new quota its parent and weights.
    created = Spec(
        profile.namespace, labels={records.PARENT: records.ROOT}, annotations={records.SHARED_WEIGHT: weight}
    )
    spec = stored.spec if stored else created
    labels = {
        records.PROFILE: profile.name,
        **{key: value for key, value in profile.quota_labels.items() if key in records.OWNED_LABELS},
        records.TREE_ID: tree_of(profile),
        records.IS_ROOT: "true",
    }
    spec = replace(
        spec,
        min={resource: format_quantity(capacity.get(resource, 0), resource) for resource in resources},
        max=dict.fromkeys(resources, unlimited),
        labels=spec.labels | labels,
    )
    return quota_from(profile.quota_name, spec, replace(stored.observed if stored else Observed(), total=capacity))


def _capacity(profile: QuotaProfile, nodes: Sequence[Node]) -> Resources:
    selector = profile.node_selector
    capacity = total(node.allocatable for node in nodes if selector and selector.matches(node.labels))
    if not profile.resource_ratio:
        return capacity
    ratio = 1.0
    with suppress(ValueError):
        if 0 < float(profile.resource_ratio) <= 1:
            ratio = float(profile.resource_ratio)
    return {
        resource: int(to_steps([amount], step_of(resource))[0] * ratio) * step_of(resource)
        for resource, amount in capacity.items()
    }


def _resources(profile: QuotaProfile) -> tuple[str, ...]:
    if profile.resource_keys:
        with suppress(ValueError):
            return names_annotation(profile.resource_keys)
    return "cpu", "memory"


def _fnv1a(text: str) -> int:
    digest = 0xCBF29CE484222325
    for byte in text.encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return digest
