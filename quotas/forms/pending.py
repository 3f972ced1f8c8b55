"""The form that checks whether pasted workloads would start, and the link that follows a pending workload."""

import dataclasses
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Self
from urllib.parse import urlencode

import msgspec
from django import forms
from django.urls import reverse
from msgspec import Raw, Struct

from koordui.core.kinds import Kind, R
from koordui.core.manifests import Manifest, misspelt_kinds, read_manifests
from koordui.core.problems import Invalid, Problem
from koordui.core.wording import listed
from koordui.web.forms import require_valid
from quotas.engine.admission_inputs import PRIORITY_CLASS
from quotas.engine.gangs import POD_GROUP
from quotas.engine.workload_manifests import WORKLOAD_KINDS, is_workload_kind
from quotas.models import PendingWorkload

MAX_PASTED_BYTES = 2**20
MAX_PASTED_WORKLOADS = 10
_MAX_FOLLOWED_CHARACTERS = 600
"""How much of a link the names of pods may take. Web servers limit the length of a URL."""


class PastedObjects(Struct):
    workloads: list[Manifest] = []
    pod_groups: list[Manifest] = []
    priority_classes: list[Manifest] = []
    skipped: list[Manifest] = []


class WorkloadCheckForm(forms.Form):
    manifest = forms.CharField(strip=False, error_messages={"required": "Paste a manifest."})
    namespace = forms.CharField(required=False)

    def objects(self) -> PastedObjects:
        """Raises Invalid."""
        require_valid(self)
        pasted = PastedObjects()
        for manifest in read_manifests(self.cleaned_data["manifest"].encode(), "The manifest", MAX_PASTED_BYTES):
            if is_workload_kind(manifest.api_version, manifest.kind):
                pasted.workloads.append(manifest)
            elif manifest.is_a(POD_GROUP):
                pasted.pod_groups.append(manifest)
            elif manifest.is_a(PRIORITY_CLASS):
                pasted.priority_classes.append(manifest)
            else:
                pasted.skipped.append(manifest)
        if misspelt := list(misspelt_kinds(pasted.skipped, WORKLOAD_KINDS)):
            raise Invalid(misspelt)
        if not 0 < len(pasted.workloads) <= MAX_PASTED_WORKLOADS:
            raise Invalid([Problem("invalid_workload", "", "", _wrong_count(pasted))])
        return pasted

    def content(self, manifest: Manifest) -> dict[str, Any]:
        """The object, in the form's namespace if it has none of its own. Raises Invalid."""
        content = manifest.content()
        metadata = content.get("metadata", {})
        namespace = metadata.get("namespace") or self.cleaned_data["namespace"] or "default"
        return content | {"metadata": metadata | {"namespace": namespace}}

    def read(self, manifest: Manifest, kind: Kind[R]) -> R:
        """The record of `content`. Raises Invalid."""
        return dataclasses.replace(manifest, json=Raw(msgspec.json.encode(self.content(manifest)))).read(kind)


def _wrong_count(pasted: PastedObjects) -> str:
    if pasted.workloads:
        return f"Paste at most {MAX_PASTED_WORKLOADS} workloads at a time. This text has {len(pasted.workloads):,}."
    others = (*pasted.skipped, *pasted.pod_groups, *pasted.priority_classes)
    found = listed({f"{other.kind} ({other.api_version})" if other.api_version else other.kind for other in others})
    only = f", only {found}" if found else ""
    return f"This text has no workload that koordui can check{only}. Paste one of these: {', '.join(WORKLOAD_KINDS)}."


class WorkloadLink(Struct, frozen=True, omit_defaults=True):
    """A workload, and the pods that it had waiting. Unlike the id of its row, this still works after they start."""

    namespace: str
    name: str
    quota_label: str = ""
    pods: str = ""
    """Names with commas between them. Of a large workload, these are only some of the pods."""
    waiting: int = 0
    """How many pods were waiting."""
    change: int = 0
    """The change that was made to start them, if any."""

    @classmethod
    def to(cls, workload: PendingWorkload) -> Self:
        names = [name for pod_set in workload.pod_sets for name in pod_set.pods]
        lengths = accumulate(len(name) + 1 for name in names)
        followed = names[: sum(length <= _MAX_FOLLOWED_CHARACTERS for length in lengths)]
        return cls(workload.namespace, workload.name, workload.quota_label, ",".join(followed), len(names))

    @classmethod
    def read(cls, query: Mapping[str, Any]) -> Self | None:
        """None if the query is not that of a link."""
        try:
            link = msgspec.convert(dict(query.items()), cls, strict=False)
        except msgspec.ValidationError:
            return None
        return None if any("\0" in str(value) for value in query.values()) else link

    @property
    def pod_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.pods[:_MAX_FOLLOWED_CHARACTERS].split(","))))

    @property
    def query(self) -> str:
        return urlencode(msgspec.to_builtins(self), safe="/,")

    def url(self, cluster_name: str) -> str:
        return f"{reverse('pending-workload', args=[cluster_name])}?{self.query}"
