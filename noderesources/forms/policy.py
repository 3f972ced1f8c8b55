"""The policy editor's form: the draft, and the stored documents that it is based on."""

import json
from typing import Any

import msgspec
from django.http import Http404

from koordui.accounts.cluster_views import ClusterRequest
from koordui.changes.forms import ChangeForm
from koordui.changes.handlers import differences_of
from koordui.changes.operations import Document, Operation
from koordui.core.problems import Invalid
from noderesources import snapshot
from noderesources.changes.handler import HANDLER
from noderesources.changes.operations import KIND, UNREAD, documents_in, parse_object, pretty, replace_policy, text_of
from noderesources.engine.fields import NORMALIZATION
from noderesources.forms.document import EditedDocument
from noderesources.status import policy_statuses


class PolicyForm(ChangeForm):
    base: dict[str, str | None]
    """The texts that the author started from, by name: the policy's, and that of an unread key being moved."""
    focus = ""
    notice = ""

    def __init__(self, request: ClusterRequest, kind: str) -> None:
        """Raises ValueError for what no page of the editor sends."""
        super().__init__(request)
        self.stored = documents_in(snapshot.config_map_data(request.cluster))
        if request.method == "POST":
            self.base = msgspec.json.decode(request.POST.get("base", ""), type=dict[str, str | None])
            if [name for name in self.base if not name.startswith(UNREAD)] != [kind]:
                raise ValueError("The form is not this policy's")
            self.draft = EditedDocument.posted(kind, request.POST)
            return
        names = [kind]
        if "move" in request.GET:
            names.append(UNREAD + request.GET["move"])
            if (self.stored.get(names[-1]) or {}).get("kind") != kind:
                raise Http404("The ConfigMap has no such unread key. It may have been moved already.")
        self.base = _texts(self.stored, names)
        self.draft = EditedDocument.of(kind, text_of(kind, self.stored.get(names[-1])))

    @property
    def kind(self) -> str:
        return self.draft.kind

    def _based_on(self, name: str) -> Document:
        text = self.base[name]
        if text is None:
            return None
        # An equal document is taken from the cluster, so that the history holds what was really there.
        seen, stored = {"kind": self.kind, "text": text}, self.stored.get(name)
        return stored if HANDLER.same(seen, stored) else seen

    def build_operations(self) -> list[Operation]:
        removals = [Operation(KIND, name, self._based_on(name), None) for name in self.base if name != self.kind]
        before, text = self._based_on(self.kind), self.draft.text()
        # An empty policy is not written, but a deleted one needs a document to show that it is off on purpose.
        if before is None and parse_object(text) == {} and policy_statuses(self.request.cluster)[self.kind].removed:
            text = pretty({"enable": False})
        return [replace_policy(self.kind, before, text), *removals]

    def act(self, action: str) -> None:
        """Do what a button asks. Raises LookupError or ValueError for an action that no button has."""
        try:
            if action == "json":
                self.draft, self.focus = EditedDocument(self.kind, self.draft.text()), action
            elif action == "form":
                self.draft, self.focus = EditedDocument.of(self.kind, self.draft.text()), action
                self.notice = self.draft.obstacle
            elif action.startswith("merge "):
                self._rebase(action.removeprefix("merge "))
            elif action.startswith(("rename ", "drop ")):
                verb, place, index = action.split()
                self.draft = self.draft.repaired(int(place), int(index), rename=verb == "rename")
            else:
                self.focus = self.draft.act(action)
        except Invalid as invalid:
            self.notice = f"Correct this first: {invalid}"

    def _rebase(self, revision: str) -> None:
        if revision != HANDLER.revision(self.stored.get(self.kind)):
            self.notice = "The policy has changed once more. Look at what is different before you go on."
            return
        view = EditedDocument.of if self.draft.sections else EditedDocument
        self.draft = view(self.kind, self._merged()[0])
        self.base = _texts(self.stored, [name for name in self.base if name == self.kind or name in self.stored])

    def _merged(self) -> tuple[str, list[str]]:
        """The draft on top of the stored policy, and the fields that both changed."""
        mine = Operation(KIND, self.kind, self._based_on(self.kind), {"kind": self.kind, "text": self.draft.text()})
        merged, conflicts = HANDLER.rebase(mine, self.stored.get(self.kind))
        return text_of(self.kind, merged.after), conflicts

    def conflict(self) -> dict[str, Any] | None:
        """What someone else has changed since the author began."""
        edits = [Operation(KIND, name, self._based_on(name), self.stored.get(name)) for name in self.base]
        if all(edit.before == edit.after for edit in edits):
            return None
        found = [difference for edit in edits for difference in differences_of(edit)]
        try:
            overruled = [field or "the whole document" for field in self._merged()[1]]
        except Invalid:
            overruled = []
        return {"differences": found, "overruled": overruled, "revision": HANDLER.revision(self.stored.get(self.kind))}

    def cpu_models(self) -> list[str]:
        if self.kind != NORMALIZATION:
            return []
        return sorted({node.cpu_info.cpu_model for node in snapshot.all_inputs(self.request.cluster) if node.cpu_info})

    @property
    def moved_keys(self) -> list[str]:
        return [name.removeprefix(UNREAD) for name in self.base if name != self.kind]

    @property
    def hidden(self) -> dict[str, str]:
        """As JSON, since a browser rewrites the line ends of what it posts."""
        return {"base": json.dumps(self.base)} | (
            {"origin": json.dumps(self.draft.origin)} if self.draft.sections else {}
        )


def _texts(stored: dict[str, Document], names: list[str]) -> dict[str, str | None]:
    return {name: document["text"] if (document := stored.get(name)) else None for name in names}
