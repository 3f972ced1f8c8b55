"""The what-if page's form, and the link that holds the same scenario."""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
from django.http import QueryDict
from django.urls import reverse

from koordui.core.problems import Invalid, Problem
from quotas.changes.operations import QuotaEdit
from quotas.engine.admission_inputs import PRIORITY_CLASS
from quotas.engine.gangs import POD_GROUP
from quotas.engine.what_if import MAX_ADDED, Scenario
from quotas.forms.pending import MAX_PASTED_BYTES, WorkloadCheckForm
from quotas.what_if import Question

MAX_LINK_LENGTH = 4000
"""In characters. gunicorn refuses a longer request."""
MAX_ROWS = 50
_TEXTS = ("drain", "selector", "then", "fewest_like", "namespace")


class AddedNodes(NamedTuple):
    like: str = ""
    number: str = ""


class EditedLimits(NamedTuple):
    quota: str = ""
    resource: str = ""
    min: str = ""
    max: str = ""


class WhatIfForm:
    """Reads what the page posts, or the query of a link. In a link, the manifest is compressed into ``workload``."""

    def __init__(self, data: QueryDict) -> None:
        self.values = {name: str(data.get(name, "")).strip() for name in _TEXTS}
        self.added = [AddedNodes(*row) for row in _rows(data, AddedNodes._fields) if any(row)]
        self.limits = [EditedLimits(*row) for row in _rows(data, EditedLimits._fields) if any(row)]
        unpacked = _unpack(str(data.get("workload", "")))
        self._damaged = unpacked is None
        self.manifest = str(data.get("manifest", "")).replace("\r\n", "\n") or unpacked or ""

    @property
    def added_rows(self) -> list[AddedNodes]:
        """For the page, which always has an empty row."""
        return [*self.added[:MAX_ROWS], AddedNodes()]

    @property
    def limit_rows(self) -> list[EditedLimits]:
        return [*self.limits[:MAX_ROWS], *[EditedLimits()] * (1 if self.limits else 2)]

    def link(self, cluster_name: str) -> str:
        """Empty if the scenario does not fit into one."""
        unused = {"then": not (self.values["drain"] or self.values["selector"]), "namespace": not self.manifest.strip()}
        pairs = [(name, value) for name, value in self.values.items() if value and not unused.get(name)]
        pairs += (pair for row in self.added for pair in row._asdict().items())
        pairs += (pair for row in self.limits for pair in row._asdict().items())
        if self.manifest.strip():
            pairs.append(("workload", urlsafe_b64encode(zlib.compress(self.manifest.encode(), 9)).decode().rstrip("=")))
        url = f"{reverse('what-if', args=[cluster_name])}?{urlencode(pairs, safe=',/')}".removesuffix("?")
        return url if len(url) <= MAX_LINK_LENGTH and len(self.manifest.encode()) <= MAX_PASTED_BYTES else ""

    def editor_url(self, cluster_name: str) -> str:
        """The ordinary editor, with the quota edits filled in. Call it only if `question` accepts them."""
        query = {"suggest": msgspec.json.encode(self._patches()).decode()}
        return reverse("quota-adjust", args=[cluster_name], query=query) if self.limits else ""

    def question(self) -> Question:
        """Raises Invalid."""
        if self._damaged:
            raise _invalid("workload", "The workload in this link cannot be read. The link may have been cut short.")
        if max(len(self.added), len(self.limits)) > MAX_ROWS:
            raise _invalid("", f"The page takes at most {MAX_ROWS} rows of each kind. REST takes more.")
        if self.values["then"] not in ("", "cordon", "delete"):
            raise _invalid("then", "Drained nodes either stay cordoned or are deleted. Choose one of the two.")
        scenario = Scenario(
            drain=self.values["drain"].replace(",", " ").split(),
            selector=self.values["selector"],
            delete=self.values["then"] == "delete",
            add=self._numbers(),
            fewest_like=self.values["fewest_like"],
        )
        edits = [QuotaEdit("update", name, fields=patch) for name, patch in self._patches().items()]
        return question_with(scenario, edits, self.manifest, self.values["namespace"])

    def _numbers(self) -> dict[str, int]:
        numbers: dict[str, int] = {}
        for like, number in self.added:
            if not (like and number.isdecimal() and len(number) < 10 and int(number)):
                raise _invalid("add", f"To add nodes, name a node to copy and a number from 1 to {MAX_ADDED:,}.")
            numbers[like] = numbers.get(like, 0) + int(number)
        return numbers

    def _patches(self) -> dict[str, dict[str, Any]]:
        patches: dict[str, dict[str, Any]] = {}
        for row in self.limits:
            if not (row.quota and row.resource and (row.min or row.max)):
                raise _invalid("quota", "To edit a quota, give its name, a resource, and a new min or max.")
            for side, quantity in (("min", row.min), ("max", row.max)):
                if quantity:
                    amounts = patches.setdefault(row.quota, {}).setdefault(side, {})
                    if amounts.setdefault(row.resource, quantity) != quantity:
                        raise _invalid("quota", f"Two rows set the {row.resource} {side} of {row.quota}. Keep one.")
        return patches


def question_with(scenario: Scenario, edits: list[QuotaEdit], manifests: str, namespace: str = "") -> Question:
    """`manifests` is YAML or JSON, as the page of pending pods takes it, or else empty. Raises Invalid."""
    if not manifests.strip():
        return Question(scenario, edits)
    form = WorkloadCheckForm({"manifest": manifests, "namespace": namespace})
    pasted = form.objects()
    return Question(
        replace(scenario, pod_groups=[form.read(manifest, POD_GROUP) for manifest in pasted.pod_groups]),
        edits,
        [form.content(manifest) for manifest in pasted.workloads],
        [form.read(manifest, PRIORITY_CLASS) for manifest in pasted.priority_classes],
    )


def _rows(data: QueryDict, names: tuple[str, ...]) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in zip_longest(*map(data.getlist, names), fillvalue="")]


def _unpack(packed: str) -> str | None:
    """None if it is damaged, or larger than a pasted manifest may be."""
    reader = zlib.decompressobj()
    try:
        text = reader.decompress(urlsafe_b64decode(f"{packed}=="), MAX_PASTED_BYTES + 1).decode()
    except (ValueError, zlib.error):
        return None
    return text if reader.eof or not packed else None


def _invalid(field: str, message: str) -> Invalid:
    return Invalid([Problem("invalid", "", field, message)])
