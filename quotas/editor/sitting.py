"""One person's time in an editor, during which others may change the same quotas.

A form carries the specs that it opened with. Saving applies only what was typed, to the quotas as they are by then,
and only once its author has acknowledged what happened in between.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from django.core.exceptions import BadRequest
from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.scope import ClusterRequest
from koordui.changes.differences import differences
from koordui.changes.editing import Attempt, save
from koordui.changes.operations import Operation
from koordui.core.problems import Problem
from quotas import fields
from quotas.editor.typed import Fields
from quotas.engine.records import Spec
from quotas.handler.drafts import Wish, operations_for, visible

REVIEW = "quotas/editor/review.html"


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


class Sitting:
    def __init__(self, request: ClusterRequest, names: Iterable[str]) -> None:
        """`names` are the quotas that a new form opens with."""
        self.request = request
        try:
            carried = msgspec.json.decode(request.POST.get("base", "{}"), type=dict[str, Spec])
        except ValueError as error:
            raise BadRequest from error
        names = list(carried or names)
        self.found = visible(request.access, request.cluster, set(names))
        self.bases = carried or {name: self.found[name][0].spec for name in names if name in self.found}
        self.shown = {name: fields.present(name, spec) for name, spec in self.bases.items()}
        self.meanwhile: list[dict[str, Any]] = []

    @property
    def base(self) -> str:
        return msgspec.json.encode(self.bases).decode()

    @property
    def acknowledgement(self) -> str:
        return digest(self.meanwhile)

    @property
    def unseen(self) -> bool:
        return bool(self.meanwhile) and self.request.POST.get("acknowledged") != self.acknowledgement

    def operations(self, patches: Mapping[str, Fields]) -> list[Operation]:
        """Raises Invalid."""
        for name, patch in patches.items():
            if name in self.found and (now := fields.present(name, self.found[name][0].spec)) != self.shown[name]:
                typed = {each.field for each in differences({}, _marked(patch))}
                changes = [(each, each.field in typed) for each in differences(self.shown[name], now)]
                self.meanwhile.append({"name": name, "changes": changes})
        wishes = [Wish("update", name, fields=patch) for name, patch in patches.items()]
        return operations_for(self.request.access, self.request.cluster, wishes)


def _marked(patch: Any) -> Any:
    """Removals too must show as fields."""
    return {key: _marked(value) for key, value in patch.items()} if isinstance(patch, dict) else "typed"


class Seen:
    """For a page whose operations follow from the cluster's state: saving makes only what its preview showed."""

    def __init__(self, request: ClusterRequest, operations: Callable[[], list[Operation]]) -> None:
        self.request, self._operations, self.digest = request, operations, digest([])

    def operations(self) -> list[Operation]:
        operations = self._operations()
        self.digest = digest(operations)
        return operations

    @property
    def unseen(self) -> bool:
        return self.request.POST.get("seen", self.digest) != self.digest


def respond(
    attempt: Attempt, template: str, done: Callable[[], str], context: dict[str, Any], *, unseen: bool = False
) -> HttpResponse:
    """The page, the preview alone for htmx, or the way on after saving. `context` may have ``hints`` for fields.

    Nothing is saved while there is something that its author has left `unseen`.
    """
    request = attempt.request
    previewing = bool(request.headers.get("HX-Request"))
    saving = request.method == "POST" and not previewing
    if saving and not unseen:
        save(attempt, done)
    context |= {"attempt": attempt, "review_template": REVIEW, "held": saving and unseen}
    context["field_notes"] = _field_notes(attempt, context.get("hints", []))
    return attempt.response or render(request, REVIEW if previewing else template, context)


def _field_notes(attempt: Attempt, hints: list[Problem]) -> list[dict[str, str]]:
    """What the page's script puts beside the fields."""
    assessment = attempt.assessment
    advice = [*assessment.forbidden, *assessment.verdict.warnings] if assessment else []
    return [
        {"tone": tone, "quota": problem.object, "field": problem.field, "message": problem.message}
        for tone, problems in (("bad", attempt.errors), ("warn", advice), ("hint", hints))
        for problem in problems[:200]
        if problem.field
    ]
