"""The forms that change quotas. They read the cluster only through the user's scope."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import msgspec
from django import forms
from django.core.exceptions import BadRequest
from django.http import Http404, QueryDict
from django.urls import reverse

from koordui.accounts.cluster_views import ClusterRequest
from koordui.changes.forms import ChangeForm
from koordui.changes.handlers import HANDLERS
from koordui.changes.merge import Difference, differences, merge_patch
from koordui.changes.operations import Operation
from koordui.core.digests import digest
from koordui.core.manifests import MAX_UPLOAD_BYTES
from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import Quantity, format_quantity, parse_quantity
from koordui.core.resources import BATCH_RENAMES, parse_resources
from koordui.core.units import by_importance
from quotas.changes.imports import ManifestImport
from quotas.changes.operations import KIND, QuotaEdit, find_target, operation, operations_for, to_document
from quotas.engine import fields
from quotas.engine.fields import present
from quotas.engine.records import ROOT, Spec
from quotas.engine.suggestions import Suggestion
from quotas.reconcile.identities import Identities
from quotas.scope import QuotaScope

Fields = dict[str, Any]
"""As `quotas.engine.fields.present` gives them, or a merge patch of those."""

SIDES = ("min", "max", "shared_weight")
SECTIONS = ("labels", "annotations")
_RESOURCE_COLUMNS = ("resource", *SIDES)
_BUDGET_COLUMNS = ("model", "budgets")
_METADATA_COLUMNS = ("new_section", "new_key", "new_value")


class Amount(NamedTuple):
    """What was typed into one input for a quantity."""

    quota: str
    side: str
    key: str
    text: str


class OtherEdit(NamedTuple):
    """A field that someone else has changed since the form opened."""

    quota: str
    difference: Difference
    conflicts: bool


def resources_of(*quotas: Fields) -> list[str]:
    return by_importance({key for shown in quotas for side in SIDES for key in shown[side]})


class ScopedForm(ChangeForm):
    """It carries, in ``identities``, which quota each of its names meant when the form first showed that name."""

    replaced = False
    """Whether another quota has taken one of those names since."""

    def __init__(self, request: ClusterRequest) -> None:
        self.scope = QuotaScope(request.access, request.cluster)
        try:
            self._first_keys = msgspec.json.decode(request.POST.get("identities", "{}"), type=dict[str, str])
        except ValueError as error:
            raise BadRequest from error
        super().__init__(request)

    def names(self) -> list[str]:
        """Of the existing quotas that the form is about."""
        return []

    @cached_property
    def _keys(self) -> dict[str, str]:
        visible = self.scope.named(self.names())
        identities = Identities(self.scope.cluster, visible)
        return {name: identity.key for name in visible if (identity := identities.current(name))}

    @property
    def identities(self) -> str:
        keys = self._keys | self._first_keys
        return msgspec.json.encode({name: keys[name] for name in self.names() if name in keys}).decode()

    def _require_same(self, name: str, field: str = "") -> None:
        if name in self._keys and self._first_keys.get(name, self._keys[name]) != self._keys[name]:
            self.replaced = True
            message = f"Another quota has taken the name {name} since you began. It is not the one that you meant."
            raise Invalid([Problem("replaced", "", field, message)])

    def amounts(self) -> Iterable[Amount]:
        return ()

    def _operations_for(self, wish: QuotaEdit) -> list[Operation]:
        return operations_for(self.scope.access, self.scope.cluster, [wish])


class UpdateForm(ScopedForm):
    """Edits existing quotas. It carries the specs that it opened with in ``base``, and changes only what was typed.

    The browser can put anything in ``base``, so that says what the author saw and never what they may see.
    """

    acknowledged = forms.CharField(required=False)

    def __init__(self, request: ClusterRequest, names: Iterable[str]) -> None:
        self._carried = _read_base(request.POST.get("base", "{}"))
        self._names = list(self._carried or names)
        self.found = QuotaScope(request.access, request.cluster).named(self._names)
        self.meanwhile: list[OtherEdit] = []
        super().__init__(request)

    def names(self) -> list[str]:
        return [*self._names, *super().names()]

    @cached_property
    def bases(self) -> dict[str, Spec]:
        return self._carried or {name: self.opening_spec(name) for name in self._names if name in self.found}

    def opening_spec(self, name: str) -> Spec:
        return self.found[name][0].spec

    @cached_property
    def shown(self) -> dict[str, Fields]:
        return {name: fields.present(name, spec) for name, spec in self.bases.items()}

    @property
    def base(self) -> str:
        return msgspec.json.encode(self.bases).decode()

    def patches(self) -> dict[str, Fields]:
        """By quota, what was typed. Raises Invalid."""
        raise NotImplementedError

    def build_operations(self) -> list[Operation]:
        operations, problems = [], []
        for name, patch in self.patches().items():
            try:
                operations.append(self._rebased(name, patch))
            except Invalid as invalid:
                problems += invalid.problems
        if problems:
            raise Invalid(problems)
        return operations

    def _rebased(self, name: str, patch: Fields) -> Operation:
        self._require_same(name)
        now, base = find_target(QuotaEdit("update", name), self.found, self.scope.whole).spec, self.bases[name]
        typed = operation(name, base, fields.merge(name, base, patch))
        rebased, conflicts = HANDLERS[KIND].rebase(typed, to_document(now))
        for difference in differences(self.shown[name], fields.present(name, now)):
            self.meanwhile.append(OtherEdit(name, difference, difference.field in conflicts))
        return rebased

    @property
    def conflicts(self) -> list[OtherEdit]:
        return [edit for edit in self.meanwhile if edit.conflicts]

    @property
    def acknowledgement(self) -> str:
        return digest(self.conflicts)

    @property
    def unacknowledged(self) -> bool:
        return bool(self.conflicts) and self.cleaned_data["acknowledged"] != self.acknowledgement


def _read_base(text: str) -> dict[str, Spec]:
    try:
        specs = msgspec.json.decode(text, type=dict[str, Spec])
        for spec in specs.values():
            parse_resources(spec.min)
            parse_resources(spec.max)
    except ValueError as error:
        raise BadRequest from error
    return specs


class QuotaForm(ScopedForm):
    """The fields of one quota. The tables' columns, and its labels and annotations, are read from `data`."""

    name: str
    opened: Fields
    """What the fields held before anything was typed."""

    namespace = forms.CharField(required=False)
    parent = forms.CharField(required=False)
    namespaces = forms.CharField(required=False)
    is_parent = forms.BooleanField(required=False)
    allow_lent = forms.BooleanField(required=False)

    @staticmethod
    def _data_for(shown: Fields, resources: list[str]) -> QueryDict:
        data = QueryDict(mutable=True)
        data.update({"namespace": shown["namespace"], "parent": "" if shown["parent"] == ROOT else shown["parent"]})
        data.update({"namespaces": ", ".join(shown["namespaces"])})
        data.update({flag: "on" for flag in ("is_parent", "allow_lent") if shown[flag]})
        data.setlist("resource", resources)
        for side in SIDES:
            data.setlist(side, [shown[side].get(key, "") for key in resources])
        data.setlist("model", list(shown["budgets"]))
        data.setlist("budgets", list(shown["budgets"].values()))
        return data

    @property
    def typed_parent(self) -> str:
        return str(self.data.get("parent", "")).strip().replace("\0", "")

    def names(self) -> list[str]:
        return [self.typed_parent] if self.typed_parent not in ("", self.opened["parent"]) else []

    def _rows(self, columns: tuple[str, ...]) -> list[dict[str, str]]:
        rows = zip_longest(*map(self.data.getlist, columns), fillvalue="")
        return [dict(zip(columns, map(_tidy, row), strict=True)) for row in rows]

    @property
    def resource_rows(self) -> list[dict[str, str]]:
        return self._rows(_RESOURCE_COLUMNS)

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
            for key, text in self.opened[section].items()
        ]

    def amounts(self) -> Iterator[Amount]:
        for heading, *sides in (_RESOURCE_COLUMNS, _BUDGET_COLUMNS):
            for row in self._rows((heading, *sides)):
                yield from (Amount(self.name, side, row[heading], row[side]) for side in sides)

    def patch(self) -> Fields:
        """How the form differs from what it opened with. Raises Invalid."""
        typed = {name: self.cleaned_data[name] for name in ("namespace", "is_parent", "allow_lent")}
        # A page leaves out a parent that its reader may not see.
        if "parent" in self.data:
            self._require_same(self.typed_parent, "parent")
            typed["parent"] = self.cleaned_data["parent"] or ("" if self.name == ROOT else ROOT)
        names = _names_in(self.cleaned_data["namespaces"])
        if names != _names_in(", ".join(self.opened["namespaces"])):
            typed["namespaces"] = names
        typed |= self._table(_RESOURCE_COLUMNS) | self._table(_BUDGET_COLUMNS) | self._metadata()
        return merge_patch({name: self.opened[name] for name in typed}, typed)

    def _table(self, columns: tuple[str, ...]) -> dict[str, dict[str, str]]:
        heading, *sides = columns
        filled = [row for row in self._rows(columns) if any(row[side] for side in sides)]
        self._require_keys([(sides[0], row[heading]) for row in filled], f"A row has amounts and no {heading}.")
        return {side: {row[heading]: row[side] for row in filled if row[side]} for side in sides}

    def _metadata(self) -> dict[str, dict[str, str]]:
        """An entry that is not posted stays. One that is emptied or named in ``remove`` goes."""
        entries = {(section, key): text for section in SECTIONS for key, text in self.opened[section].items()}
        for path in self.data:
            section, _, key = path.partition(".")
            if section in SECTIONS and (text := _tidy(str(self.data[path]))) != _tidy(entries.get((section, key), "")):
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


def _tidy(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def _names_in(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,;]+", text)))


class QuotaCreateForm(QuotaForm):
    def __init__(self, request: ClusterRequest) -> None:
        self.name, self.opened = request.POST.get("name", "").strip(), fields.present("", Spec(""))
        super().__init__(request)

    def opening_data(self) -> QueryDict:
        """A child must cap the same resources as its parent, so it starts with its parent's max."""
        shown, parent = self.opened, self.request.GET.get("parent", "")
        if found := self.scope.named([parent]).get(parent):
            shown = shown | {"parent": parent, "max": fields.present(parent, found[0].spec)["max"]}
        return self._data_for(shown, resources_of(shown) or ["cpu", "memory"])

    def build_operations(self) -> list[Operation]:
        return self._operations_for(QuotaEdit("create", self.name, fields=self.patch())) if self.name else []


class QuotaEditForm(UpdateForm, QuotaForm):
    def __init__(self, request: ClusterRequest, name: str) -> None:
        self.name = name
        super().__init__(request, [name])
        self.opened = self._opened()

    def _opened(self) -> Fields:
        if self.name not in self.shown:
            raise Http404(self.scope.no_such_quota)
        return self.shown[self.name]

    def opening_data(self) -> QueryDict:
        shown = self._opened()
        data = self._data_for(shown, resources_of(shown))
        if not self.scope.whole and not self.scope.named([shown["parent"]]):
            del data["parent"]
        return data

    def patches(self) -> dict[str, Fields]:
        # Even an empty one, since saving repairs a damaged quota.
        return {self.name: self.patch()}


class QuotaTableForm(UpdateForm):
    """The min, max and weights of several quotas. An input is named like ``ads max.cpu``."""

    @cached_property
    def resources(self) -> list[str]:
        return resources_of(*self.shown.values())

    def cells(self, name: str, resource: str) -> list[dict[str, str]]:
        cells = []
        for side in SIDES:
            field, was = f"{side}.{resource}", self.shown[name][side].get(resource, "")
            value = str(self.data.get(f"{name} {field}", was)).strip()
            cells.append({"name": f"{name} {field}", "side": side, "field": field, "was": was, "value": value})
        return cells

    def amounts(self) -> Iterator[Amount]:
        for name in self.shown:
            for resource in self.resources:
                yield from (Amount(name, cell["side"], resource, cell["value"]) for cell in self.cells(name, resource))

    def patches(self) -> dict[str, Fields]:
        patches: dict[str, Fields] = {}
        for name, side, key, text in self.amounts():
            if text != self.shown[name][side].get(key, ""):
                patches.setdefault(name, {}).setdefault(side, {})[key] = text or None
        return patches


class SuggestionForm(QuotaTableForm):
    """Opens with `suggested` typed in, as if that had been done when the quotas had the values in `made_from`."""

    def __init__(
        self, request: ClusterRequest, suggested: Mapping[str, Fields], made_from: Mapping[str, Fields]
    ) -> None:
        self.suggested, self.made_from = suggested, made_from
        super().__init__(request, suggested)

    def _applicable(self, name: str, patch: Fields) -> Fields:
        """Weights that are not written follow the max by themselves, and writing one would zero the others."""
        weighted = fields.present(name, self.found[name][0].spec)["shared_weight"]
        return {side: amounts for side, amounts in patch.items() if weighted or side != "shared_weight"}

    def opening_spec(self, name: str) -> Spec:
        return fields.patched(name, super().opening_spec(name), self._applicable(name, self.made_from.get(name, {})))

    @cached_property
    def resources(self) -> list[str]:
        suggested = [dict.fromkeys(SIDES, ()) | self.suggested.get(name, {}) for name in self.shown]
        return resources_of(*self.shown.values(), *suggested)

    def opening_data(self) -> QueryDict:
        data = QueryDict(mutable=True)
        for name in self.shown:
            for side, amounts in self._applicable(name, self.suggested[name]).items():
                data.update({f"{name} {side}.{key}": str(quantity or "0") for key, quantity in amounts.items()})
        return data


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
        self._require_same(self.name)
        namespace, recursive = self.cleaned_data["namespace"], self.cleaned_data["recursive"]
        return self._operations_for(QuotaEdit("delete", self.name, namespace=namespace, recursive=recursive))


class ImportForm(ScopedForm):
    """A browser forgets a chosen file, or refuses one that has changed. So the form carries it itself, in ``kept``."""

    follows_cluster = True

    text = forms.CharField(required=False, strip=False)
    prune = forms.BooleanField(required=False)

    @cached_property
    def file(self) -> tuple[str, bytes] | None:
        if upload := self.request.FILES.get("file"):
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
        job = ManifestImport(self.scope.access, self.scope.cluster, self.cleaned_data["prune"])
        operations = job.operations(self.sources) if self.sources else []
        self.warnings = job.warnings
        return operations


_Amounts = dict[str, dict[Literal["min", "max", "shared_weight"], dict[str, Quantity | None]]]
"""By quota, side and resource."""


def suggestion_url(cluster_name: str, suggestion: Suggestion) -> str:
    """It carries only the suggested fields, with the values that they had, so a later edit of one is a conflict."""
    suggested: _Amounts = {}
    made_from: _Amounts = {}
    for adjustment in suggestion.adjustments:
        name, side, resource = adjustment.quota, adjustment.field, adjustment.resource
        written = present(name, suggestion.specs[name])[side]
        # The quota may have the resource under a deprecated name.
        key = next(key for key in (resource, *written) if key in written and BATCH_RENAMES.get(key, key) == resource)
        for amounts, amount in ((suggested, adjustment.after), (made_from, adjustment.before)):
            amounts.setdefault(name, {}).setdefault(side, {})[key] = (
                None if amount is None else format_quantity(amount, resource)
            )
    query = {"suggest": msgspec.json.encode(suggested).decode(), "from": msgspec.json.encode(made_from).decode()}
    return reverse("quota-adjust", args=[cluster_name], query=query)


def read_suggestion(query: QueryDict) -> tuple[dict[str, Any], dict[str, Any]]:
    """The suggested values, and those that they were made from."""
    try:
        suggested = msgspec.json.decode(str(query.get("suggest", "")), type=_Amounts)
        made_from = msgspec.json.decode(str(query.get("from", "{}")), type=_Amounts)
        for sides in made_from.values():
            for quantity in (quantity for amounts in sides.values() for quantity in amounts.values()):
                parse_quantity(0 if quantity is None else quantity)
    except ValueError:
        raise Http404("This link holds no suggestion. It may have been cut short.") from None
    return suggested, made_from
