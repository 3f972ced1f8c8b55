"""From the bytes of manifests to operations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from koordui.accounts.access import Access
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.core.manifests import MAX_UPLOAD_BYTES, Manifest, read_manifests
from koordui.core.problems import Invalid, Problem
from quotas.engine.export import import_change
from quotas.engine.records import ELASTIC_QUOTA, OWNED_ANNOTATIONS, OWNED_LABELS, WRITTEN_BACK, Quota, Spec
from quotas.engine.rules import listed
from quotas.handler.documents import operation
from quotas.handler.drafts import visible_quotas

_EXPECTED = {*OWNED_LABELS, *OWNED_ANNOTATIONS, *WRITTEN_BACK, "kubectl.kubernetes.io/last-applied-configuration"}


@dataclass
class Import:
    access: Access
    cluster: Cluster
    prune: bool
    """Delete the quotas that the manifests lack, among those that the user may see."""
    warnings: list[Problem] = field(default_factory=list)
    """What `operations` found in the manifests and left out."""

    def operations(self, sources: Mapping[str, bytes]) -> list[Operation]:
        """`sources` are keyed by what messages should call them. Raises Invalid."""
        manifests = [each for name, data in sources.items() for each in read_manifests(data, name, MAX_UPLOAD_BYTES)]
        own = [manifest for manifest in manifests if manifest.is_a(ELASTIC_QUOTA)]
        if not own:
            message = f"There is no {ELASTIC_QUOTA.name} of {ELASTIC_QUOTA.api_version} in {' or '.join(sources)}."
            raise Invalid([Problem("no_quotas", "", "", message)])
        quotas = visible_quotas(self.access, self.cluster)
        change = import_change(quotas, own, prune=self.prune)
        self.warnings = [*_skipped(manifests), *_unwritten(own)]
        return _operations(quotas, change)


def _operations(quotas: list[Quota], change: Mapping[str, Spec | None]) -> list[Operation]:
    stored = {f"{quota.namespace}/{quota.name}": quota for quota in quotas}
    deleted = [stored[key] for key, spec in change.items() if spec is None]
    leaving = {quota.name: quota for quota in deleted}
    homes = {quota.name: quota.namespace for quota in quotas}
    operations, problems = [], []
    for name, spec in change.items():
        if spec is None:
            continue
        before = stored.get(f"{spec.namespace}/{name}") or leaving.get(name)
        if before is None and name in homes:
            message = (
                f"A quota named {name} already exists in namespace {homes[name]}, and the manifest has it in "
                f"{spec.namespace}. Correct metadata.namespace, or prune to create it again there."
            )
            problems.append(Problem("duplicate_name", name, "namespace", message))
        operations.append(operation(name, before.spec if before else None, spec))
    if problems:
        raise Invalid(problems)
    replaced = {(op.before["namespace"], op.name) for op in operations if op.before}
    return operations + [operation(q.name, q.spec, None) for q in deleted if (q.namespace, q.name) not in replaced]


def _skipped(manifests: list[Manifest]) -> Iterator[Problem]:
    if others := {f"{each.kind} {each.name}"[:200] for each in manifests if not each.is_a(ELASTIC_QUOTA)}:
        message = (
            f"Only {ELASTIC_QUOTA.name} objects of {ELASTIC_QUOTA.api_version} are imported, not {listed(others)}."
        )
        yield Problem("skipped", "", "", message)


def _unwritten(manifests: list[Manifest]) -> Iterator[Problem]:
    holders: dict[tuple[str, str], set[str]] = {}
    for manifest in manifests:
        metadata = manifest.content()["metadata"]
        for section in ("labels", "annotations"):
            for key in metadata.get(section, {}).keys() - _EXPECTED:
                holders.setdefault((section, key), set()).add(manifest.name)
    for (section, key), names in sorted(holders.items()):
        message = (
            f"The {section[:-1]} {key} on {listed(names)} is not one that koordui owns, so it is not written and "
            "whatever the cluster has stays. Set it with kubectl."
        )
        yield Problem("not_owned", "", f"{section}.{key}", message)
