"""The policy editor's form. It holds the edited document, and the stored documents that the edit started from."""

import json
from typing import Any
from urllib.parse import urlencode

import msgspec
from django import forms
from django.http import Http404, QueryDict

from koordui.accounts.base_views import ClusterRequest
from koordui.changes.forms import ChangeForm
from koordui.changes.handlers import differences_of
from koordui.changes.operations import Document, Operation
from koordui.core.problems import Invalid
from noderesources import snapshot
from noderesources.changes.handler import HANDLER
from noderesources.changes.operations import (
    KIND,
    UNREAD,
    documents_in,
    format_json,
    parse_object,
    replace_policy,
    text_of,
)
from noderesources.engine.checks import check_document
from noderesources.engine.fields import NORMALIZATION
from noderesources.forms.document import EditedDocument
from noderesources.policy_status import policy_statuses


class PolicyForm(ChangeForm):
    action = forms.CharField(required=False)
    """Set by the buttons that change the form without saving it, such as ``add-rule``."""

    base: dict[str, str | None]
    """The texts that the author started from, by name: the policy's, and that of any unread key being moved."""
    focus = ""
    """The name of the input that gets the focus after an action."""
    notice = ""

    def __init__(self, request: ClusterRequest, kind: str) -> None:
        """Raises ValueError for data that the editor's page would never post."""
        super().__init__(request)
        self.stored = documents_in(snapshot.config_map_data(request.cluster))
        self.release = request.cluster.config.manager
        if request.method == "POST":
            self.base = msgspec.json.decode(self.data.get("base", ""), type=dict[str, str | None])
            if [name for name in self.base if not name.startswith(UNREAD)] != [kind]:
                raise ValueError("The form belongs to another policy")
            self.document = EditedDocument.from_post(kind, self.release, self.data)
            return
        names = [kind]
        if "move" in self.data:
            names.append(f"{UNREAD}{self.data['move']}")
            if (self.stored.get(names[-1]) or {}).get("kind") != kind:
                raise Http404("The ConfigMap has no such key. It may have been moved already.")
        self.base = _texts(self.stored, names)
        self.document = EditedDocument.from_text(kind, self.release, text_of(kind, self.stored.get(names[-1])))

    def opening_data(self) -> QueryDict:
        """``?move=KEY`` opens the text of an unread key, to move it into the policy."""
        return QueryDict(urlencode({key: text for key, text in self.request.GET.items() if key == "move"}))

    @property
    def kind(self) -> str:
        return self.document.kind

    def _base_document(self, name: str) -> Document:
        text = self.base[name]
        if text is None:
            return None
        # Prefer the cluster's copy of an equal document, so that the history records its exact text.
        seen, stored = {"kind": self.kind, "text": text}, self.stored.get(name)
        return stored if HANDLER.same(seen, stored) else seen

    def build_operations(self) -> list[Operation]:
        removals = [Operation(KIND, name, self._base_document(name), None) for name in self.base if name != self.kind]
        before, text = self._base_document(self.kind), self.document.text()
        # A text that is not a JSON object has no fields to compare, so it must not become an operation with a diff.
        if parse_object(text) is None and (errors := check_document(self.kind, text, {}, self.release).errors):
            raise Invalid(errors)
        # An empty policy is not written, but a deleted one needs a document to show that it is off on purpose.
        if before is None and parse_object(text) == {} and policy_statuses(self.request.cluster)[self.kind].removed:
            text = format_json({"enable": False})
        return [replace_policy(self.kind, before, text, self.release), *removals]

    def apply_action(self, action: str) -> None:
        """Do what a button asks. Raises LookupError or ValueError for an unknown action."""
        try:
            if action == "json":
                self.document, self.focus = EditedDocument(self.kind, self.release, self.document.text()), action
            elif action == "form":
                self.document, self.focus = (
                    EditedDocument.from_text(self.kind, self.release, self.document.text()),
                    action,
                )
                self.notice = self.document.json_only_reason
            elif action.startswith("merge "):
                self._rebase(action.removeprefix("merge "))
            elif action.startswith(("rename ", "drop ")):
                verb, position, index = action.split()
                self.document = self.document.fix_unknown_field(int(position), int(index), rename=verb == "rename")
            else:
                self.focus = self.document.apply_action(action)
        except Invalid as invalid:
            self.notice = f"Correct this first: {invalid}"

    def _rebase(self, revision: str) -> None:
        if revision != HANDLER.revision(self.stored.get(self.kind)):
            self.notice = "Someone has changed the policy again. Check the differences, and then combine the edits."
            return
        reopen = EditedDocument.from_text if self.document.sections else EditedDocument
        self.document = reopen(self.kind, self.release, self._merged()[0])
        self.base = _texts(self.stored, [name for name in self.base if name == self.kind or name in self.stored])

    def _merged(self) -> tuple[str, list[str]]:
        """The edit applied to the policy as it is stored now, and the fields that both sides changed."""
        edited = {"kind": self.kind, "text": self.document.text()}
        mine = Operation(KIND, self.kind, self._base_document(self.kind), edited)
        merged, conflicts = HANDLER.rebase(mine, self.stored.get(self.kind))
        return text_of(self.kind, merged.after), conflicts

    def conflict(self) -> dict[str, Any] | None:
        """What someone else has changed since the author opened the form, if anything."""
        edits = [Operation(KIND, name, self._base_document(name), self.stored.get(name)) for name in self.base]
        if all(edit.before == edit.after for edit in edits):
            return None
        differences = [difference for edit in edits for difference in differences_of(edit)]
        try:
            overlapping = [field or "the whole document" for field in self._merged()[1]]
        except Invalid:
            overlapping = []
        revision = HANDLER.revision(self.stored.get(self.kind))
        return {"differences": differences, "overlapping": overlapping, "revision": revision}

    def cpu_models(self) -> list[str]:
        if self.kind != NORMALIZATION:
            return []
        return sorted({node.cpu_info.cpu_model for node in snapshot.all_inputs(self.request.cluster) if node.cpu_info})

    @property
    def moved_keys(self) -> list[str]:
        return [name.removeprefix(UNREAD) for name in self.base if name != self.kind]

    @property
    def hidden_inputs(self) -> dict[str, str]:
        """The values are JSON, because a browser rewrites the line endings in what it posts."""
        origin = {"origin": json.dumps(self.document.original_text)} if self.document.sections else {}
        return {"base": json.dumps(self.base), **origin}


def _texts(stored: dict[str, Document], names: list[str]) -> dict[str, str | None]:
    return {name: document["text"] if (document := stored.get(name)) else None for name in names}
