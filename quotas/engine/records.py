"""The parts of ElasticQuota and ElasticQuotaProfile that koordui keeps, and how they are read from the API."""

from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from koordui.core.kinds import ApiStruct, FieldManager, Kind, ManagedMetadata, Metadata
from koordui.core.resources import BATCH_RENAMES, Quantities, Resources, parse_resources, with_current_names
from koordui.core.selectors import Selector

ROOT = "koordinator-root-quota"
SYSTEM = "koordinator-system-quota"
DEFAULT = "koordinator-default-quota"
BUILT_IN = (ROOT, SYSTEM, DEFAULT)

_PREFIX = "quota.scheduling.koordinator.sh/"
PARENT = _PREFIX + "parent"
IS_PARENT = _PREFIX + "is-parent"
ALLOW_LENT = _PREFIX + "allow-lent-resource"
ALLOW_FORCE_UPDATE = _PREFIX + "allow-force-update"
TREE_ID = _PREFIX + "tree-id"
IS_ROOT = _PREFIX + "is-root"
PROFILE = _PREFIX + "profile"
IGNORE_DEFAULT_TREE = _PREFIX + "ignore-default-tree"
SHARED_WEIGHT = _PREFIX + "shared-weight"
NAMESPACES = _PREFIX + "namespaces"
STRICT_KEYS = _PREFIX + "max-strict-check-resource-keys"
ADMISSION = _PREFIX + "admission"
TOTAL_RESOURCE = _PREFIX + "total-resource"
RESOURCE_KEYS = _PREFIX + "resource-keys"
BUDGETS = "koordui/budgets"

OWNED_LABELS = (PARENT, IS_PARENT, ALLOW_LENT, ALLOW_FORCE_UPDATE, TREE_ID, IS_ROOT, PROFILE, IGNORE_DEFAULT_TREE)
OWNED_ANNOTATIONS = (SHARED_WEIGHT, NAMESPACES, STRICT_KEYS, ADMISSION, BUDGETS)
FIELD_NAMES = {
    **{PARENT: "parent", IS_PARENT: "is_parent", ALLOW_LENT: "allow_lent", TREE_ID: "tree", BUDGETS: "budgets"},
    **{SHARED_WEIGHT: "shared_weight", NAMESPACES: "namespaces", STRICT_KEYS: "strict_keys", ADMISSION: "admission"},
}
"""The name that REST, the forms and errors give to each of these labels and annotations."""
EXPORTED, ON_LOAN = "koordui/exported", "koordui/loan"
"""Annotations that only exported files have. They are never stored on a quota."""
_TOOL_KEYS = (
    *(EXPORTED, ON_LOAN, "kubectl.kubernetes.io/last-applied-configuration", "applyset.kubernetes.io/"),
    *("argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance", "argocd.argoproj.io/installation-id"),
    *("kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"),
    *("kapp.k14s.io/", "kopf.zalando.org/", "objectset.rio.cattle.io/"),
)


def is_users_key(key: str) -> bool:
    """Whether a label or annotation is the users' own, such as ``cost-centre``, and not a setting or a tool's."""
    return "koordinator.sh/" not in key and key != BUDGETS and not key.startswith(_TOOL_KEYS)


class Spec(Struct, frozen=True, gc=False, omit_defaults=True):
    """The parts of a quota that people write, exactly as written. koordui changes nothing else."""

    namespace: str
    min: Quantities = {}
    max: Quantities = {}
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    @property
    def limits(self) -> dict[str, Quantities]:
        return {"min": self.min, "max": self.max}


class Observed(Struct, frozen=True, gc=False, omit_defaults=True):
    """What the cluster and Koordinator have added to a quota."""

    uid: str = ""
    deleting: bool = False
    gitops: str = ""
    writer: FieldManager = field(default_factory=FieldManager)
    total: Resources = {}
    """The total resources of a tree. Only the tree's top quota has it."""
    runtime: Resources | None = None
    used: Resources = {}
    guaranteed: Resources = {}
    malformed: tuple[str, ...] = ()
    """The annotations of the scheduler or the profile controller that cannot be parsed."""
    has_users_keys: bool = False
    """False in a record that koordui 0.1.0 stored, whose spec lacks the users' own labels and annotations."""


class Quota(Struct, frozen=True, gc=False, omit_defaults=True):
    """A quota as the scheduler reads it. Build one with `quota_from`, which derives the other fields from `spec`."""

    name: str
    spec: Spec
    observed: Observed = field(default_factory=Observed)
    parent: str = ROOT
    is_parent: bool = False
    allow_lent: bool = True
    tree: str = ""
    is_root: bool = False
    min: Resources = {}
    """Here and in `max`, deprecated batch resources have their current names. The webhook reads `spec` instead."""
    max: Resources = {}
    shared_weight: Resources = {}
    """Empty if it is absent or malformed."""
    namespaces: tuple[str, ...] = ()
    malformed: tuple[str, ...] = ()
    """Those of `OWNED_ANNOTATIONS` that cannot be parsed. They are treated as absent."""
    caps: Resources = {}
    """Hard limits on what the whole subtree uses, which are neither lent nor shared. Only decorators set them."""

    @property
    def namespace(self) -> str:
        return self.spec.namespace


_decode_quantities = msgspec.json.Decoder(dict[str, str | int | float | None] | None).decode
_decode_names = msgspec.json.Decoder(list[str | None] | None).decode


def resource_annotation(text: str) -> Resources:
    """Parses an annotation that holds a JSON resource list. Raises ValueError."""
    quantities = _decode_quantities(text or "null") or {}
    return parse_resources({name: 0 if quantity is None else quantity for name, quantity in quantities.items()})


def names_annotation(text: str) -> tuple[str, ...]:
    """Parses an annotation that holds a JSON array of names. Raises ValueError."""
    return tuple(name or "" for name in _decode_names(text or "null") or ())


def _parse_annotations(annotations: dict[str, str], keys: tuple[str, ...]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The values of the annotations that can be parsed, and the keys of those that cannot."""
    values: dict[str, Any] = {}
    malformed = []
    for key in keys:
        if text := annotations.get(key):
            try:
                values[key] = (names_annotation if key in (NAMESPACES, STRICT_KEYS) else resource_annotation)(text)
            except ValueError:
                malformed.append(key)
    return values, tuple(malformed)


def quota_from(name: str, spec: Spec, observed: Observed | None = None) -> Quota:
    """Raises QuantityError for a min or max that is not a quantity."""
    values, malformed = _parse_annotations(spec.annotations, OWNED_ANNOTATIONS)
    return Quota(
        name=name,
        spec=spec,
        observed=observed or Observed(),
        parent="" if name == ROOT else spec.labels.get(PARENT) or ROOT,
        is_parent=spec.labels.get(IS_PARENT) == "true",
        allow_lent=spec.labels.get(ALLOW_LENT) != "false",
        tree=spec.labels.get(TREE_ID, ""),
        is_root=spec.labels.get(IS_ROOT) == "true",
        min=with_current_names(parse_resources(spec.min), BATCH_RENAMES),
        max=with_current_names(parse_resources(spec.max), BATCH_RENAMES),
        shared_weight=values.get(SHARED_WEIGHT, {}),
        namespaces=values.get(NAMESPACES, ()),
        malformed=malformed,
    )


class QuotaProfile(Struct, frozen=True, omit_defaults=True):
    namespace: str
    name: str
    quota_name: str = ""
    node_selector: Selector | None = None
    quota_labels: dict[str, str] = {}
    resource_ratio: str = ""
    tree: str = ""
    resource_keys: str = ""
    """The annotation `RESOURCE_KEYS`, not yet parsed."""


class _ElasticQuotaSpec(ApiStruct):
    min: Quantities = {}
    max: Quantities = {}


class _ElasticQuotaStatus(ApiStruct):
    used: Quantities = {}


class _ElasticQuota(ApiStruct):
    metadata: ManagedMetadata
    spec: _ElasticQuotaSpec = field(default_factory=_ElasticQuotaSpec)
    status: _ElasticQuotaStatus = field(default_factory=_ElasticQuotaStatus)


WRITTEN_BACK = (
    *(_PREFIX + name for name in ("runtime", "request", "child-request", "guaranteed", "allocated")),
    *(_PREFIX + name for name in ("non-preemptible-request", "non-preemptible-used")),
)
_OWNED_FIELDS = frozenset(f"f:{key}" for key in OWNED_LABELS + OWNED_ANNOTATIONS)


def _owns_spec(fields: dict[str, Any]) -> bool:
    metadata = fields.get("f:metadata", {})
    keys = [*metadata.get("f:labels", ()), *metadata.get("f:annotations", ())]
    return "f:spec" in fields or any(key in _OWNED_FIELDS or (key != "." and is_users_key(key[2:])) for key in keys)


def _written_by_people(entries: dict[str, str], owned: tuple[str, ...]) -> dict[str, str]:
    return {key: entries[key] for key in owned if key in entries} | _users_entries(entries)


def _users_entries(entries: dict[str, str]) -> dict[str, str]:
    return {key: entries[key] for key in sorted(entries) if is_users_key(key)}


def with_users_keys(spec: Spec, other: Spec) -> Spec:
    """Adds to `spec` the users' own labels and annotations that only `other` has."""

    def filled(own: dict[str, str], others: dict[str, str]) -> dict[str, str]:
        return own | {key: value for key, value in _users_entries(others).items() if key not in own}

    labels, annotations = filled(spec.labels, other.labels), filled(spec.annotations, other.annotations)
    return replace(spec, labels=labels, annotations=annotations)


def _quota_record(quota: _ElasticQuota) -> Quota:
    meta = quota.metadata
    spec = Spec(
        namespace=meta.namespace or "default",
        min=quota.spec.min,
        max=quota.spec.max,
        labels=_written_by_people(meta.labels, OWNED_LABELS),
        annotations=_written_by_people(meta.annotations, OWNED_ANNOTATIONS),
    )
    values, malformed = _parse_annotations(meta.annotations, (*WRITTEN_BACK, TOTAL_RESOURCE))
    observed = Observed(
        uid=meta.uid,
        deleting=meta.deletion_timestamp is not None,
        gitops=meta.gitops(),
        writer=meta.last_writer(_owns_spec),
        total=values.get(TOTAL_RESOURCE, {}),
        runtime=values.get(_PREFIX + "runtime"),
        used=parse_resources(quota.status.used),
        guaranteed=values.get(_PREFIX + "guaranteed", {}),
        malformed=malformed,
        has_users_keys=True,
    )
    return quota_from(meta.name, spec, observed)


class _ElasticQuotaProfileSpec(ApiStruct):
    quota_name: str = ""
    node_selector: Selector | None = None
    quota_labels: dict[str, str] = {}
    resource_ratio: str = ""


class _ElasticQuotaProfile(ApiStruct):
    metadata: Metadata
    spec: _ElasticQuotaProfileSpec = field(default_factory=_ElasticQuotaProfileSpec)


def _profile_record(profile: _ElasticQuotaProfile) -> QuotaProfile:
    meta = profile.metadata
    return QuotaProfile(
        namespace=meta.namespace or "default",
        name=meta.name,
        **asdict(profile.spec),
        tree=meta.labels.get(TREE_ID, ""),
        resource_keys=meta.annotations.get(RESOURCE_KEYS, ""),
    )


ELASTIC_QUOTA = Kind(
    "ElasticQuota", "scheduling.sigs.k8s.io/v1alpha1", "elasticquotas", _ElasticQuota, Quota, _quota_record
)
QUOTA_PROFILE = Kind(
    "ElasticQuotaProfile",
    "quota.koordinator.sh/v1alpha1",
    "elasticquotaprofiles",
    _ElasticQuotaProfile,
    QuotaProfile,
    _profile_record,
)
