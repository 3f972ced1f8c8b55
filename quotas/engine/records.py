"""The slim records of ElasticQuota and ElasticQuotaProfile."""

from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from koordui.core.kinds import ApiStruct, FieldManager, Kind, ManagedMetadata, Metadata
from koordui.core.resources import BATCH_RENAMES, Quantities, Resources, parse_resources, with_current_names
from koordui.core.selectors import Selector

ROOT = "koordinator-root-quota"
SYSTEM = "koordinator-system-quota"
DEFAULT = "koordinator-default-quota"
BUILT_IN = (ROOT, SYSTEM, DEFAULT)

_Q = "quota.scheduling.koordinator.sh/"
PARENT = _Q + "parent"
IS_PARENT = _Q + "is-parent"
ALLOW_LENT = _Q + "allow-lent-resource"
ALLOW_FORCE_UPDATE = _Q + "allow-force-update"
TREE_ID = _Q + "tree-id"
IS_ROOT = _Q + "is-root"
PROFILE = _Q + "profile"
IGNORE_DEFAULT_TREE = _Q + "ignore-default-tree"
SHARED_WEIGHT = _Q + "shared-weight"
NAMESPACES = _Q + "namespaces"
STRICT_KEYS = _Q + "max-strict-check-resource-keys"
ADMISSION = _Q + "admission"
TOTAL_RESOURCE = _Q + "total-resource"
RESOURCE_KEYS = _Q + "resource-keys"
BUDGETS = "koordui/budgets"

OWNED_LABELS = (PARENT, IS_PARENT, ALLOW_LENT, ALLOW_FORCE_UPDATE, TREE_ID, IS_ROOT, PROFILE, IGNORE_DEFAULT_TREE)
OWNED_ANNOTATIONS = (SHARED_WEIGHT, NAMESPACES, STRICT_KEYS, ADMISSION, BUDGETS)
EXPORTED, ON_LOAN = "koordui/exported", "koordui/loan"
"""Notes in an export, which are no part of a quota."""
_BOOKKEEPING = (
    *(EXPORTED, ON_LOAN, "kubectl.kubernetes.io/last-applied-configuration", "applyset.kubernetes.io/"),
    *("argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance", "argocd.argoproj.io/installation-id"),
    *("kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"),
    *("kapp.k14s.io/", "kopf.zalando.org/", "objectset.rio.cattle.io/"),
)


def is_users_key(key: str) -> bool:
    """Whether a label or annotation is the users' own, such as ``cost-centre``: no setting, and no tool's record."""
    return "koordinator.sh/" not in key and key != BUDGETS and not key.startswith(_BOOKKEEPING)


class Spec(Struct, frozen=True, gc=False, omit_defaults=True):
    """What people write in a quota, exactly as written, without what controllers add. koordui changes nothing else."""

    namespace: str
    min: Quantities = {}
    max: Quantities = {}
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Observed(Struct, frozen=True, gc=False, omit_defaults=True):
    """What the cluster and Koordinator have added to a quota."""

    uid: str = ""
    deleting: bool = False
    gitops: str = ""
    writer: FieldManager = field(default_factory=FieldManager)
    total: Resources = {}
    """The total of a tree, on its root."""
    runtime: Resources | None = None
    used: Resources = {}
    guaranteed: Resources = {}
    malformed: tuple[str, ...] = ()
    """Annotations of the scheduler or the profile controller that do not parse."""
    has_users_keys: bool = False
    """False in a record that 0.1.0 mirrored, whose spec lacks the users' own labels and annotations."""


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
    """With deprecated batch names renamed, as `max` is. The webhook reads `spec` instead."""
    max: Resources = {}
    shared_weight: Resources = {}
    """Empty if it is absent or malformed."""
    namespaces: tuple[str, ...] = ()
    malformed: tuple[str, ...] = ()
    """Owned annotations that do not parse, and so are read as absent."""
    caps: Resources = {}
    """Set only by decorators: hard limits on the use of the whole subtree, which are neither lent nor shared."""

    @property
    def namespace(self) -> str:
        return self.spec.namespace


def resource_annotation(text: str) -> Resources:
    """The list in an annotation. Raises ValueError."""
    quantities = msgspec.json.decode(text or "null", type=dict[str, str | int | float | None] | None) or {}
    return parse_resources({name: 0 if quantity is None else quantity for name, quantity in quantities.items()})


def names_annotation(text: str) -> tuple[str, ...]:
    """The array of names in an annotation. Raises ValueError."""
    return tuple(name or "" for name in msgspec.json.decode(text or "null", type=list[str | None] | None) or ())


def _parsed(annotations: dict[str, str], keys: tuple[str, ...]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Those of the annotations that parse, and the keys of those that do not."""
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
    """Raises QuantityError for a min or max that is no quantity."""
    values, malformed = _parsed(spec.annotations, OWNED_ANNOTATIONS)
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
    """The annotation, as written."""


class _ElasticQuotaSpec(ApiStruct):
    min: Quantities = {}
    max: Quantities = {}


class _ElasticQuotaStatus(ApiStruct):
    used: Quantities = {}


class _ElasticQuota(ApiStruct):
    metadata: ManagedMetadata
    spec: _ElasticQuotaSpec = field(default_factory=_ElasticQuotaSpec)
    status: _ElasticQuotaStatus = field(default_factory=_ElasticQuotaStatus)


WRITTEN_BACK = tuple(
    _Q + name
    for name in (
        "runtime",
        "request",
        "child-request",
        "guaranteed",
        "allocated",
        "non-preemptible-request",
        "non-preemptible-used",
    )
)
_OWNED_FIELDS = frozenset(f"f:{key}" for key in OWNED_LABELS + OWNED_ANNOTATIONS)


def _owns_spec(fields: dict[str, Any]) -> bool:
    metadata = fields.get("f:metadata", {})
    keys = [*metadata.get("f:labels", ()), *metadata.get("f:annotations", ())]
    return "f:spec" in fields or any(key in _OWNED_FIELDS or (key != "." and is_users_key(key[2:])) for key in keys)


def _authored(entries: dict[str, str], owned: tuple[str, ...]) -> dict[str, str]:
    return {key: entries[key] for key in owned if key in entries} | _users_entries(entries)


def _users_entries(entries: dict[str, str]) -> dict[str, str]:
    return {key: entries[key] for key in sorted(entries) if is_users_key(key)}


def with_users_keys(spec: Spec, other: Spec) -> Spec:
    """`spec`, with the users' own labels and annotations of `other` wherever it has none of that key."""

    def filled(own: dict[str, str], others: dict[str, str]) -> dict[str, str]:
        return own | {key: value for key, value in _users_entries(others).items() if key not in own}

    labels, annotations = filled(spec.labels, other.labels), filled(spec.annotations, other.annotations)
    return replace(spec, labels=labels, annotations=annotations)


def _slim_quota(quota: _ElasticQuota) -> Quota:
    meta = quota.metadata
    spec = Spec(
        namespace=meta.namespace or "default",
        min=quota.spec.min,
        max=quota.spec.max,
        labels=_authored(meta.labels, OWNED_LABELS),
        annotations=_authored(meta.annotations, OWNED_ANNOTATIONS),
    )
    values, malformed = _parsed(meta.annotations, (*WRITTEN_BACK, TOTAL_RESOURCE))
    observed = Observed(
        uid=meta.uid,
        deleting=meta.deletion_timestamp is not None,
        gitops=meta.gitops(),
        writer=meta.last_writer(_owns_spec),
        total=values.get(TOTAL_RESOURCE, {}),
        runtime=values.get(_Q + "runtime"),
        used=parse_resources(quota.status.used),
        guaranteed=values.get(_Q + "guaranteed", {}),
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


def _slim_profile(profile: _ElasticQuotaProfile) -> QuotaProfile:
    meta, spec = profile.metadata, profile.spec
    return QuotaProfile(
        namespace=meta.namespace or "default",
        name=meta.name,
        quota_name=spec.quota_name,
        node_selector=spec.node_selector,
        quota_labels=spec.quota_labels,
        resource_ratio=spec.resource_ratio,
        tree=meta.labels.get(TREE_ID, ""),
        resource_keys=meta.annotations.get(RESOURCE_KEYS, ""),
    )


ELASTIC_QUOTA = Kind(
    "ElasticQuota", "scheduling.sigs.k8s.io/v1alpha1", "elasticquotas", _ElasticQuota, Quota, _slim_quota
)
QUOTA_PROFILE = Kind(
    "ElasticQuotaProfile",
    "quota.koordinator.sh/v1alpha1",
    "elasticquotaprofiles",
    _ElasticQuotaProfile,
    QuotaProfile,
    _slim_profile,
)
