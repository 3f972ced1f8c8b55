"""The forms that change quotas. They read the cluster only through the user's scope."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec
from django import forms
from django.core.exceptions import BadRequest
from django.http import Http404, QueryDict

from koordui.accounts.base_views import ClusterRequest
from koordui.changes.forms import ChangeForm
from koordui.changes.handlers import HANDLERS
from koordui.changes.merge import Difference, differences, merge_patch
from koordui.changes.operations import Operation
from koordui.core.digests import digest
from koordui.core.manifests import MAX_UPLOAD_BYTES
from koordui.core.problems import Invalid, Problem
from koordui.core.resources import parse_resources
from koordui.core.units import by_importance
from quotas.changes.gpu_cards import with_gpu_cards
from quotas.changes.imports import import_files
from quotas.changes.operations import (
    KIND,
    QuotaEdit,
    apply_gpu_cards,
    find_target,
    operations_for,
    quota_operation,
    split_gpu_cards,
    to_document,
)
from quotas.engine import fields, gpu_field
from quotas.engine.gpu_limits import sorted_gpu_names
from quotas.engine.records import ROOT, Quota, Spec
from quotas.forms.gpus import GpuInputs
from quotas.reconcile.identities import Identities
from quotas.scope import QuotaScope

Fields = dict[str, Any]
"""A quota's fields as REST names them, or a merge patch of those fields."""

AMOUNT_FIELDS = ("min", "max", "shared_weight")
SECTIONS = ("labels", "annotations")
_RESOURCE_COLUMNS = ("resource", *AMOUNT_FIELDS)
_BUDGET_COLUMNS = ("model", "budgets")
_METADATA_COLUMNS = ("new_section", "new_key", "new_value")


class AmountInput(NamedTuple):
    """What was typed into one input for a quantity."""

    quota: str
    side: str
    key: str
    text: str


class ConcurrentEdit(NamedTuple):
    """A field that someone else has changed since the form opened."""

    quota: str
    difference: Difference
    conflicts: bool


def resources_of(*quotas: Fields) -> list[str]:
    return by_importance({key for values in quotas for side in AMOUNT_FIELDS for key in values[side]})


class HiddenJSONField(forms.Field):
    """A JSON object that the page carries for the server. No user types it, so a malformed one is a bad request."""

    def __init__(self, value_type: type) -> None:
        super().__init__(required=False)
        self.decoder = msgspec.json.Decoder(dict[str, value_type])  # type: ignore[valid-type]

    def to_python(self, value: str | None) -> dict[str, Any]:
        try:
            return self.decoder.decode("{}" if value is None else value)
        except ValueError as error:
            raise BadRequest from error


class ScopedForm(ChangeForm):
    """The base of every form that changes quotas."""

    identities = HiddenJSONField(str)
    """Which quota each name meant when the form first showed it. A quota can be deleted and its name used again."""
    warned = forms.CharField(required=False)
    """The digests of the warnings about typing mistakes that the user has seen."""

    replaced = False
    """Whether another quota has taken one of the form's names since it opened."""

    def __init__(self, request: ClusterRequest) -> None:
        self.scope = QuotaScope(request.access, request.cluster)
        super().__init__(request)

    def names(self) -> list[str]:
        """The names of the existing quotas that the form is about."""
        return []

    def amounts(self) -> Iterable[AmountInput]:
        return ()

    def _posted(self, name: str) -> dict[str, Any]:
        """The value of a `HiddenJSONField`. It is needed before the rest of the form can be validated."""
        value: dict[str, Any] = self.fields[name].clean(self.data.get(name))
        return value

    @cached_property
    def _identity_keys(self) -> dict[str, str]:
        visible = self.scope.named(self.names())
        identities = Identities(self.scope.cluster, visible)
        return {name: identity.key for name in visible if (identity := identities.current(name))}

    @property
    def identities_json(self) -> str:
        keys = self._identity_keys | self._posted("identities")
        return msgspec.json.encode({name: keys[name] for name in self.names() if name in keys}).decode()

    def _require_same_quota(self, name: str, field: str = "") -> None:
        key = self._identity_keys.get(name)
        if key and self.cleaned_data["identities"].get(name, key) != key:
            self.replaced = True
            message = f"Another quota has taken the name {name} since you began. It is not the one that you meant."
            raise Invalid([Problem("replaced", "", field, message)])


class UpdateForm(ScopedForm):
    """Edits existing quotas. It changes only the fields that were edited, so other people's edits stay."""

    base = HiddenJSONField(Spec)
    """The specs as they were when the form opened. The browser can send anything here, so it grants no access."""
    acknowledged = forms.CharField(required=False)
    """The digest of the conflicts that the user has agreed to overwrite."""
    all_gpu_names = forms.BooleanField(required=False)
    """Whether to add `gpu_keys_to_add`."""

    def __init__(self, request: ClusterRequest, names: Iterable[str]) -> None:
        self._opening_names = list(names)
        self.concurrent_edits: list[ConcurrentEdit] = []
        super().__init__(request)

    def patches(self) -> dict[str, Fields]:
        """What was typed, as a merge patch for each quota. Raises Invalid."""
        raise NotImplementedError

    def build_operations(self) -> list[Operation]:
        """Applies each patch to the spec that the form opened with, and rebases that on the quota as it is now."""
        typed, problems, current, cards = [], [], {}, dict[str, gpu_field.CardsBySide]()
        for name, patch in self.patches().items():
            try:
                self._require_same_quota(name)
                current[name] = find_target(self.scope, QuotaEdit("update", name), self.stored).spec
                base, (plain, in_cards) = self.opening_specs[name], split_gpu_cards(name, patch)
                typed.append(quota_operation(name, base, fields.apply_patch(name, base, plain)))
                cards |= in_cards
            except Invalid as invalid:
                problems += invalid.problems
        if problems:
            raise Invalid(problems)
        return [self._rebased(op, current[op.name]) for op in apply_gpu_cards(self.scope, typed, cards)]

    def _rebased(self, typed: Operation, now: Spec) -> Operation:
        name = typed.name
        rebased, conflicts = HANDLERS[KIND].rebase(typed, to_document(now))
        for difference in differences(self.opening_values[name], fields.spec_to_fields(name, now)):
            self.concurrent_edits.append(ConcurrentEdit(name, difference, difference.field in conflicts))
        return rebased

    @cached_property
    def _posted_specs(self) -> dict[str, Spec]:
        specs: dict[str, Spec] = self._posted("base")
        try:
            for spec in specs.values():
                parse_resources(spec.min)
                parse_resources(spec.max)
        except ValueError as error:
            raise BadRequest from error
        return specs

    @property
    def _edited_names(self) -> list[str]:
        return list(self._posted_specs or self._opening_names)

    def names(self) -> list[str]:
        return [*self._edited_names, *super().names()]

    @cached_property
    def stored(self) -> dict[str, list[Quota]]:
        """The edited quotas as they are now."""
        return self.scope.named(self._edited_names)

    @cached_property
    def opening_specs(self) -> dict[str, Spec]:
        return self._posted_specs or {
            name: self.opening_spec(name) for name in self._opening_names if name in self.stored
        }

    def opening_spec(self, name: str) -> Spec:
        return self.stored[name][0].spec

    @cached_property
    def opening_values(self) -> dict[str, Fields]:
        return {name: fields.spec_to_fields(name, spec) for name, spec in self.opening_specs.items()}

    @cached_property
    def gpu_keys_to_add(self) -> dict[str, set[str]]:
        """By quota, the keys that its max gets if its GPU limits are repeated under every name."""
        specs = {name: spec for name, spec in self.opening_specs.items() if name in self.stored}
        single = [name for name in specs if gpu_field.cards_in(parse_resources(specs[name].max), "max") is not None]
        try:
            edits = {name: (spec, spec) for name, spec in specs.items()}
            completed = with_gpu_cards(self.scope, edits, {name: {} for name in single}) if single else {}
        except Invalid:
            return {}
        return {name: added for name, spec in completed.items() if (added := spec.max.keys() - specs[name].max.keys())}

    @property
    def added_gpu_names(self) -> tuple[str, ...]:
        return sorted_gpu_names({key for keys in self.gpu_keys_to_add.values() for key in keys})

    def _completes_gpus(self, name: str) -> bool:
        return self.cleaned_data["all_gpu_names"] and name in self.gpu_keys_to_add

    @property
    def base_json(self) -> str:
        return msgspec.json.encode(self.opening_specs).decode()

    @property
    def conflicts(self) -> list[ConcurrentEdit]:
        return [edit for edit in self.concurrent_edits if edit.conflicts]

    @property
    def conflicts_digest(self) -> str:
        return digest(self.conflicts)

    @property
    def unacknowledged(self) -> bool:
        return bool(self.conflicts) and self.cleaned_data["acknowledged"] != self.conflicts_digest


class QuotaForm(ScopedForm):
    """The fields of one quota. Its tables can have any number of rows, so their inputs are read from `data`."""

    name: str
    opening_fields: Fields
    """What the fields held before anything was typed."""

    namespace = forms.CharField(required=False)
    parent = forms.CharField(required=False)
    namespaces = forms.CharField(required=False)
    is_parent = forms.BooleanField(required=False)
    allow_lent = forms.BooleanField(required=False)

    @staticmethod
    def _data_for(values: Fields, resources: list[str]) -> QueryDict:
        data = QueryDict(mutable=True)
        data.update({"namespace": values["namespace"], "parent": "" if values["parent"] == ROOT else values["parent"]})
        data.update({"namespaces": ", ".join(values["namespaces"])})
        data.update({flag: "on" for flag in ("is_parent", "allow_lent") if values[flag]})
        data.setlist("resource", resources)
        for side in AMOUNT_FIELDS:
            data.setlist(side, [values[side].get(key, "") for key in resources])
        data.setlist("model", list(values["budgets"]))
        data.setlist("budgets", list(values["budgets"].values()))
        return data

    @property
    def typed_parent(self) -> str:
        return str(self.data.get("parent", "")).strip().replace("\0", "")

    def names(self) -> list[str]:
        return [self.typed_parent] if self.typed_parent not in ("", self.opening_fields["parent"]) else []

    def _rows(self, columns: tuple[str, ...]) -> list[dict[str, str]]:
        rows = zip_longest(*map(self.data.getlist, columns), fillvalue="")
        return [dict(zip(columns, map(_strip, row), strict=True)) for row in rows]

    @property
    def resource_rows(self) -> list[dict[str, str]]:
        """Without the `gpu_rows`."""
        return [row for row in self._rows(_RESOURCE_COLUMNS) if row["resource"] not in gpu_field.MEASURED_NAMES]

    @property
    def gpu_rows(self) -> list[dict[str, str]]:
        """The rows of the resources that the GPUs field stands for."""
        return [row for row in self._rows(_RESOURCE_COLUMNS) if row["resource"] in gpu_field.MEASURED_NAMES]

    @property
    def gpus(self) -> GpuInputs:
        return GpuInputs(Spec(""), self.data)

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpu_rows or self.scope.gpu_offer.names or self.gpus.patch(complete=False))

    @property
    def shows_gpu_rows(self) -> bool:
        """Whether the rows say something that the GPUs field does not."""
        stored = self.opening_fields
        edited = any(
            row[side] != stored[side].get(row["resource"], "") for row in self.gpu_rows for side in AMOUNT_FIELDS
        )
        return edited or not self.gpus.shows_all(self.scope.gpu_offer)

    @property
    def budget_rows(self) -> list[dict[str, str]]:
        return self._rows(_BUDGET_COLUMNS)

    @property
    def new_metadata_rows(self) -> list[dict[str, str]]:
        return self._rows(_METADATA_COLUMNS)

    @property
    def metadata_rows(self) -> list[dict[str, Any]]:
        """The labels and annotations that the quota has, apart from those with a field of their own."""
        removed = self.data.getlist("remove")
        return [
            {"section": section, "key": key, "path": (path := f"{section}.{key}")}
            | {"text": self.data.get(path, text), "removed": path in removed}
            for section in SECTIONS
            for key, text in self.opening_fields[section].items()
        ]

    def amounts(self) -> Iterator[AmountInput]:
        for heading, *sides in (_RESOURCE_COLUMNS, _BUDGET_COLUMNS):
            for row in self._rows((heading, *sides)):
                yield from (AmountInput(self.name, side, row[heading], row[side]) for side in sides)

    def patch(self) -> Fields:
        """How the form differs from what it opening_fields with. Raises Invalid."""
        typed = {name: self.cleaned_data[name] for name in ("namespace", "is_parent", "allow_lent")}
        # The page has no parent field if the user may not see the parent.
        if "parent" in self.data:
            self._require_same_quota(self.typed_parent, "parent")
            typed["parent"] = self.cleaned_data["parent"] or ("" if self.name == ROOT else ROOT)
        names = _split_names(self.cleaned_data["namespaces"])
        if names != _split_names(", ".join(self.opening_fields["namespaces"])):
            typed["namespaces"] = names
        typed |= self._table(_RESOURCE_COLUMNS) | self._table(_BUDGET_COLUMNS) | self._metadata()
        return merge_patch({name: self.opening_fields[name] for name in typed}, typed)

    def _table(self, columns: tuple[str, ...]) -> dict[str, dict[str, str]]:
        heading, *sides = columns
        filled = [row for row in self._rows(columns) if any(row[side] for side in sides)]
        self._require_keys([(sides[0], row[heading]) for row in filled], f"A row has amounts and no {heading}.")
        return {side: {row[heading]: row[side] for row in filled if row[side]} for side in sides}

    def _metadata(self) -> dict[str, dict[str, str]]:
        """A label or annotation that is not posted stays. One that is emptied or listed in ``remove`` is removed."""
        entries = {(section, key): text for section in SECTIONS for key, text in self.opening_fields[section].items()}
        for path in self.data:
            section, _, key = path.partition(".")
            if section in SECTIONS and (text := _strip(str(self.data[path]))) != _strip(
                entries.get((section, key), "")
            ):
                entries[section, key] = text
                if not text:
                    del entries[section, key]
        removed = self.data.getlist("remove")
        rows = [(section, key, text) for (section, key), text in entries.items() if f"{section}.{key}" not in removed]
        rows += [
            (row["new_section"] if row["new_section"] in SECTIONS else SECTIONS[0], row["new_key"], row["new_value"])
            for row in self.new_metadata_rows
            if row["new_key"] or row["new_value"]
        ]
        self._require_keys([row[:2] for row in rows], "A label or annotation has a value and no key.")
        return {wanted: {key: text for section, key, text in rows if section == wanted} for wanted in SECTIONS}

    def _require_keys(self, paths: list[tuple[str, str]], unnamed: str) -> None:
        seen = set()
        for field, key in paths:
            if not key or (field, key) in seen:
                message = f"Two rows are for {key}. Keep one." if key else f"{unnamed} Name one."
                raise Invalid([Problem("invalid", self.name, f"{field}.{key}", message)])
            seen.add((field, key))


def _strip(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def _split_names(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,;]+", text)))


class QuotaCreateForm(QuotaForm):
    def __init__(self, request: ClusterRequest) -> None:
        self.opening_fields = fields.spec_to_fields("", Spec(""))
        super().__init__(request)
        self.name = str(self.data.get("name", "")).strip()

    def opening_data(self) -> QueryDict:
        """A child must limit the same resources as its parent, so it starts with its parent's max."""
        values, parent, cards = self.opening_fields, self.request.GET.get("parent", ""), None
        if found := self.scope.named([parent]).get(parent):
            maximum = fields.spec_to_fields(parent, found[0].spec)["max"]
            if (cards := gpu_field.cards_in(found[0].max, "max")) is not None:
                in_field = self.scope.gpu_offer.measurable(maximum)
                maximum = {key: text for key, text in maximum.items() if key not in in_field}
            values = values | {"parent": parent, "max": maximum}
        data = self._data_for(values, resources_of(values) or ["cpu", "memory"])
        data[f"{gpu_field.FIELD}.max"] = gpu_field.format_cards(cards)
        return data

    def build_operations(self) -> list[Operation]:
        if not self.name:
            return []
        patch = self.patch() | self.gpus.patch(complete=False)
        return operations_for(self.scope, [QuotaEdit("create", self.name, fields=patch)])


class QuotaEditForm(UpdateForm, QuotaForm):
    def __init__(self, request: ClusterRequest, name: str) -> None:
        self.name = name
        super().__init__(request, [name])
        self.opening_fields = self._opening_fields()

    def _opening_fields(self) -> Fields:
        if self.name not in self.opening_values:
            raise Http404(self.scope.no_such_quota)
        return self.opening_values[self.name]

    def opening_data(self) -> QueryDict:
        values = self._opening_fields()
        if (model := self.request.GET.get("model")) in values["budgets"] and "budget" in self.request.GET:
            values = values | {"budgets": values["budgets"] | {model: self.request.GET["budget"]}}
        data = self._data_for(values, resources_of(values))
        if not self.scope.whole and not self.scope.named([values["parent"]]):
            del data["parent"]
        data["all_gpu_names"] = self.request.GET.get("all_gpu_names", "")
        return data

    @property
    def gpus(self) -> GpuInputs:
        return GpuInputs(self.opening_specs[self.name], self.data)

    def patches(self) -> dict[str, Fields]:
        # An empty patch counts too, because saving repairs a damaged quota.
        patch = self.patch()
        return {self.name: patch | self.gpus.patch(self._completes_gpus(self.name) or self._needs_gpu_keys(patch))}

    def _needs_gpu_keys(self, patch: Fields) -> bool:
        """Whether the quota moves to a parent that the webhook allows only if its GPU limits get more names."""
        if "parent" not in patch or self.scope.cluster.config.in_effect.enable_update_resource_key:
            return False
        own = parse_resources(self.opening_specs[self.name].max)
        parents = self.scope.named([patch["parent"]]).get(patch["parent"], ())
        lacking = any(gpu_field.MEASURED_NAMES & (parent.max.keys() - own.keys()) for parent in parents)
        return lacking and gpu_field.cards_in(own, "max") is not None


class QuotaTableForm(UpdateForm):
    """The min, max and weights of several quotas. An input is named like ``ads max.cpu``."""

    @cached_property
    def resources(self) -> list[str]:
        return resources_of(*self.opening_values.values())

    @property
    def shown_resources(self) -> list[str]:
        return self.resources

    def cells(self, name: str, resource: str) -> list[dict[str, str]]:
        cells = []
        for side in AMOUNT_FIELDS:
            field, was = f"{side}.{resource}", self.opening_values[name][side].get(resource, "")
            value = str(self.data.get(f"{name} {field}", was)).strip()
            cells.append({"name": f"{name} {field}", "side": side, "field": field, "was": was, "value": value})
        return cells

    def amounts(self) -> Iterator[AmountInput]:
        for name in self.opening_values:
            for resource in self.resources:
                yield from (
                    AmountInput(name, cell["side"], resource, cell["value"]) for cell in self.cells(name, resource)
                )

    def patches(self) -> dict[str, Fields]:
        patches: dict[str, Fields] = {}
        for name, side, key, text in self.amounts():
            if text != self.opening_values[name][side].get(key, ""):
                patches.setdefault(name, {}).setdefault(side, {})[key] = text or None
        return patches


class RebalanceForm(QuotaTableForm):
    """It has the GPUs field in place of the resources that it stands for, unless those disagree in some quota."""

    @cached_property
    def gpus(self) -> dict[str, GpuInputs]:
        """By quota. It is empty if none of them has a GPU key."""
        inputs = {name: GpuInputs(spec, self.data, f"{name} ") for name, spec in self.opening_specs.items()}
        return inputs if any(gpus.has_keys for gpus in inputs.values()) else {}

    @property
    def shown_resources(self) -> list[str]:
        in_field = all(gpus.shows_all(self.scope.gpu_offer) for gpus in self.gpus.values())
        return [name for name in self.resources if not (in_field and name in gpu_field.MEASURED_NAMES)]

    def patches(self) -> dict[str, Fields]:
        patches = super().patches()
        for name, gpus in self.gpus.items():
            if patch := gpus.patch(self._completes_gpus(name)):
                patches[name] = patches.get(name, {}) | patch
        return patches


class QuotaDeleteForm(ScopedForm):
    follows_cluster = True

    namespace = forms.CharField(required=False)
    recursive = forms.BooleanField(required=False)

    def __init__(self, request: ClusterRequest, name: str) -> None:
        super().__init__(request)
        self.name, self.duplicates = name, self.scope.named([name]).get(name, [])
        if not self.duplicates:
            raise Http404(self.scope.no_such_quota)

    def names(self) -> list[str]:
        return [self.name]

    def opening_data(self) -> QueryDict:
        data = QueryDict(mutable=True)
        data["namespace"] = self.request.GET.get("namespace", "")
        data["recursive"] = "on" if "recursive" in self.request.GET else ""
        return data

    def build_operations(self) -> list[Operation]:
        self._require_same_quota(self.name)
        namespace, recursive = self.cleaned_data["namespace"], self.cleaned_data["recursive"]
        return operations_for(self.scope, [QuotaEdit("delete", self.name, namespace=namespace, recursive=recursive)])


class ImportForm(ScopedForm):
    """A browser forgets a chosen file, and will not send one that has changed, so the form keeps a copy in ``kept``."""

    follows_cluster = True

    text = forms.CharField(required=False, strip=False)
    prune = forms.BooleanField(required=False)

    @cached_property
    def file(self) -> tuple[str, bytes] | None:
        if upload := self.files.get("file"):
            return str(upload.name), upload.read(MAX_UPLOAD_BYTES + 1)
        try:
            kept = b64decode(str(self.data.get("kept", "")))
        except ValueError as error:
            raise BadRequest from error
        return (str(self.data.get("kept_name", "the file")), kept) if kept else None

    @property
    def kept_file(self) -> dict[str, str] | None:
        return {"name": self.file[0], "data": b64encode(self.file[1]).decode()} if self.file else None

    @cached_property
    def sources(self) -> dict[str, bytes]:
        text = str(self.data.get("text", ""))
        return dict([self.file] if self.file else []) | ({"the pasted text": text.encode()} if text.strip() else {})

    def build_operations(self) -> list[Operation]:
        if not self.sources:
            return []
        operations, self.warnings = import_files(self.scope, self.sources, self.cleaned_data["prune"])
        return operations


class RebalanceSearchForm(forms.Form):
    """Which of a parent's children the table shows."""

    search = forms.CharField(required=False)

    def matches(self, names: Iterable[str]) -> list[str]:
        words = (self.cleaned_data["search"] if self.is_valid() else "").lower().replace(",", " ").split() or [""]
        return sorted({name for name in names if any(word in name for word in words)})
