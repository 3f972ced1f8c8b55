"""One request to the policy editor: the draft, and the stored documents that it is based on."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec
from django.http import Http404

from koordui.accounts.scope import ClusterRequest
from koordui.changes.differences import differences
from koordui.changes.editing import Attempt
from koordui.changes.handlers import presented
from koordui.changes.operations import Document, Operation
from koordui.cluster.sources import NODES
from koordui.core.problems import Invalid
from noderesources import state
from noderesources.engine.fields import NORMALIZATION
from noderesources.policies import layout
from noderesources.policies.documents import KIND, UNREAD, documents_in, replacement, text_of
from noderesources.policies.draft import Draft
from noderesources.policies.handler import HANDLER
from noderesources.policies.merge import Merged, merge


@dataclass
class Editor:
    request: ClusterRequest
    draft: Draft
    stored: dict[str, Document]
    base: dict[str, str | None]
    """The texts that the author started from, by name: the policy's, and that of an unread key being moved."""
    focus: str = ""
    notice: str = ""

    @classmethod
    def of(cls, request: ClusterRequest, kind: str) -> "Editor":
        """Raises ValueError for what no page of the editor sends."""
        stored = documents_in(state.documents(request.cluster))
        if request.method == "POST":
            base = msgspec.json.decode(request.POST.get("base", ""), type=dict[str, str | None])
            if [name for name in base if not name.startswith(UNREAD)] != [kind]:
                raise ValueError("The form is not this policy's")
            return cls(request, Draft.posted(kind, request.POST), stored, base)
        names = [kind]
        if "move" in request.GET:
            names.append(UNREAD + request.GET["move"])
            if (stored.get(names[-1]) or {}).get("kind") != kind:
                raise Http404("The ConfigMap has no such unread key. It may have been moved already.")
        return cls(request, Draft.of(kind, text_of(kind, stored.get(names[-1]))), stored, _texts(stored, names))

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

    def operations(self) -> list[Operation]:
        removals = [Operation(KIND, name, self._based_on(name), None) for name in self.base if name != self.kind]
        return [replacement(self.kind, self._based_on(self.kind), self.draft.text()), *removals]

    def act(self, action: str) -> None:
        """Do what a button asks. Raises LookupError or ValueError for an action that no button has."""
        try:
            if action == "json":
                self.draft, self.focus = Draft(self.kind, self.draft.text()), action
            elif action == "form":
                self.draft, self.focus = Draft.of(self.kind, self.draft.text()), action
                self.notice = self.draft.obstacle
            elif action.startswith("merge "):
                self._rebase(action.removeprefix("merge "))
            else:
                self.focus = self.draft.act(action)
        except Invalid as invalid:
            self.notice = f"Correct this first: {invalid}"

    def _rebase(self, revision: str) -> None:
        if revision != HANDLER.revision(self.stored.get(self.kind)):
            self.notice = "The policy has changed once more. Look at what is different before you go on."
            return
        view = Draft.of if self.draft.sections else Draft
        self.draft = view(self.kind, self._merged().text)
        self.base = _texts(self.stored, [name for name in self.base if name == self.kind or name in self.stored])

    def _merged(self) -> Merged:
        base, theirs = (text_of(self.kind, side) for side in (self._based_on(self.kind), self.stored.get(self.kind)))
        return merge(base, self.draft.text(), theirs)

    def conflict(self) -> dict[str, Any] | None:
        """What someone else has changed since the author began."""
        edits = [Operation(KIND, name, self._based_on(name), self.stored.get(name)) for name in self.base]
        if all(edit.before == edit.after for edit in edits):
            return None
        found = [difference for edit in edits for difference in differences(**presented(edit))]
        try:
            overruled = self._merged().overruled
        except Invalid:
            overruled = []
        return {"differences": found, "overruled": overruled, "revision": HANDLER.revision(self.stored.get(self.kind))}

    def context(self, attempt: Attempt | None = None) -> dict[str, Any]:
        nodes = list(NODES.records(self.request.cluster).values()) if len(self.draft.sections) > 1 else []
        parts = layout.parts_of(self.draft, nodes)
        errors = attempt.errors if attempt else []
        layout.place_messages(
            parts, errors, attempt.assessment.verdict.warnings if attempt and attempt.assessment else []
        )
        context = {"editor": self, "attempt": attempt, "parts": parts, "errors": errors, "nodes": len(nodes)}
        return context | {"labels": layout.label_keys(nodes)}

    def cpu_models(self) -> list[str]:
        if self.kind != NORMALIZATION:
            return []
        return sorted({each.cpu_info.cpu_model for each in state.all_inputs(self.request.cluster) if each.cpu_info})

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
