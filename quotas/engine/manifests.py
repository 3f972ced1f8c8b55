"""Exports quotas as manifests, and imports manifests as a change. Importing an export changes nothing."""

from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any

from koordui.core.capabilities import Release
from koordui.core.gojson import join_path
from koordui.core.manifests import Manifest, misspelt_kinds
from koordui.core.problems import Invalid, Problem
from koordui.core.yaml_documents import dump_yaml
from quotas.engine.plan import same_spec
from quotas.engine.records import BUILT_IN, ELASTIC_QUOTA, ROOT, SYSTEM, Quota, Spec, quota_from, with_users_keys
from quotas.engine.tree import depths, parents_of
from quotas.engine.webhook import QuotaTopology, with_defaults

METADATA_FIELDS = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName", "generation"),
    *("uid", "resourceVersion", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_FIELDS = {
    "": ("apiVersion", "kind", "metadata", "spec", "status"),
    "metadata": METADATA_FIELDS,
    "spec": ("min", "max"),
}


def quota_manifest(name: str, spec: Spec) -> dict[str, Any]:
    """The manifest that creates a quota, without anything that controllers add."""
    metadata = {"name": name, "namespace": spec.namespace, "labels": spec.labels, "annotations": spec.annotations}
    return {
        "apiVersion": ELASTIC_QUOTA.api_version,
        "kind": ELASTIC_QUOTA.name,
        "metadata": {key: value for key, value in metadata.items() if value},
        "spec": {side: dict(sorted(values.items())) for side, values in spec.limits.items() if values},
    }


def export_manifests(quotas: Iterable[Quota]) -> list[dict[str, Any]]:
    """Parents come first, as the webhook requires. The root and system quotas cannot be edited, and are left out."""
    quotas = [quota for quota in quotas if quota.name not in (ROOT, SYSTEM)]
    parents = parents_of(quotas)
    depth = depths(parents, parents)
    quotas.sort(key=lambda quota: (depth[quota.name], quota.name, quota.namespace))
    return [quota_manifest(quota.name, quota.spec) for quota in quotas]


def export_yaml(quotas: Iterable[Quota]) -> str:
    return dump_yaml(export_manifests(quotas))


def import_change(
    quotas: Iterable[Quota], manifests: list[Manifest], manager: Release, *, prune: bool
) -> dict[str, Spec | None]:
    """The change that applies the ElasticQuotas among `manifests`, leaving out those that would not change.

    As with kubectl, the users' own labels and annotations stay if a manifest lacks them. `prune` also deletes every
    quota that the manifests lack, except the built-in ones. Raises Invalid.
    """
    wanted = _specs(manifests)
    quotas = list(quotas)
    present, topology = {(quota.namespace, quota.name): quota.spec for quota in quotas}, QuotaTopology(quotas)
    change: dict[str, Spec | None] = {}
    for (namespace, name), spec in wanted.items():
        stored = present.get((namespace, name))
        spec = with_users_keys(spec, stored or topology.quotas[name].spec) if name in topology.quotas else spec
        # A quota that this very manifest created differs from it by the webhook's defaults.
        if stored and (
            same_spec(stored, spec) or stored == with_defaults(topology, quota_from(name, spec), manager).spec
        ):
            continue
        if change.setdefault(name, spec) is not spec:
            message = f"The manifests have a quota named {name} in two namespaces. Names are unique across the cluster."
            raise Invalid([Problem("duplicate_name", name, "name", message)])
    if prune:
        change |= {"/".join(key): None for key in present if key not in wanted and key[1] not in BUILT_IN}
    return change


def _specs(manifests: list[Manifest]) -> dict[tuple[str, str], Spec]:
    specs: dict[tuple[str, str], Spec] = {}
    problems = list(misspelt_kinds(manifests, [ELASTIC_QUOTA.name]))
    for manifest in (manifest for manifest in manifests if manifest.is_a(ELASTIC_QUOTA)):
        try:
            quota = manifest.read(ELASTIC_QUOTA)
            problems += _unknown_fields(manifest)
        except Invalid as error:
            problems += error.problems
            continue
        if not same_spec(specs.setdefault((quota.namespace, quota.name), quota.spec), quota.spec):
            message = "An earlier document has different values for this quota. Keep one of the two."
            problems.append(manifest.problem("duplicate_manifest", "", message))
    if problems:
        raise Invalid(problems)
    return specs


def _unknown_fields(manifest: Manifest) -> Iterator[Problem]:
    """kubectl refuses these too. Ignoring a misspelt ``max`` would remove the limit."""
    content = manifest.content()
    for path, known in _FIELDS.items():
        for key in content.get(path, {}) if path else content:
            if key not in known:
                yield manifest.problem("unknown_field", join_path(path, key), unknown_field_message(key, known))


def unknown_field_message(key: str, known: Collection[str]) -> str:
    if close := get_close_matches(key[:64], known, n=1) or get_close_matches(key[:64].lower(), known, n=1):
        return f"There is no such field. Write {close[0]}."
    examples = f" The fields here include {', '.join(islice(known, 5))}." if known else ""
    return f"There is no such field. Check its spelling and its indentation.{examples}"
