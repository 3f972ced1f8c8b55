"""What every editor page shares: previewing as the user types, and saving."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from koordui.accounts.scope import ClusterRequest
from koordui.changes.differences import differences
from koordui.changes.handlers import HANDLERS, presented
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.changes.submit import Assessment, assess, submit, wait_for
from koordui.cluster.models import Cluster
from koordui.core.manifests_yaml import dump
from koordui.core.problems import Invalid, Problem

SHOWN_OPERATIONS = 50
PAGE_WAIT_SECONDS = 3
"""After this the browser goes to the change's own page, which shows its progress."""


def shown_operations(cluster: Cluster, operations: list[Operation]) -> list[dict[str, Any]]:
    """For ``changes/operations.html``."""
    return [
        {
            "kind": operation.kind,
            "name": operation.name,
            "verb": operation.verb,
            "url": HANDLERS[operation.kind].url(cluster.name, operation.name),
            "differences": differences(**presented(operation)),
        }
        for operation in operations[:SHOWN_OPERATIONS]
    ]


def _typed_expiry(request: ClusterRequest) -> datetime | None:
    try:
        expires_at: datetime | None = forms.DateTimeField(required=False).clean(request.POST.get("expires_at"))
    except forms.ValidationError as error:
        raise Invalid([Problem("invalid", "", "expires_at", "The end of the loan is not a date and time.")]) from error
    return expires_at


@dataclass
class Attempt:
    """For ``changes/review.html`` and ``changes/commit.html``."""

    request: ClusterRequest
    assessment: Assessment | None = None
    errors: list[Problem] = field(default_factory=list)
    response: HttpResponse | None = None
    """If set, the view returns it. Otherwise it renders its form again, with this attempt."""

    @classmethod
    def of(
        cls, request: ClusterRequest, operations: Callable[[], list[Operation]], expires_at: datetime | None = None
    ) -> "Attempt":
        """A preview. `operations` may raise Invalid."""
        attempt = cls(request)
        try:
            attempt.assessment = assess(
                request.access, request.cluster, operations(), expires_at or _typed_expiry(request)
            )
            attempt.assessment.check()
        except Invalid as invalid:
            attempt.errors = invalid.problems
        return attempt

    @property
    def harms_digest(self) -> str:
        """A confirmation names the harms that it was given for, so that it does not cover one that arose since."""
        harms = self.assessment.verdict.harms if self.assessment else []
        return hashlib.sha256(repr(sorted({(harm.code, harm.object) for harm in harms})).encode()).hexdigest()[:16]

    @property
    def confirmed(self) -> bool:
        return self.request.POST.get("confirm") == self.harms_digest

    @property
    def operations(self) -> list[dict[str, Any]]:
        return shown_operations(self.request.cluster, self.assessment.operations if self.assessment else [])

    @property
    def manifests(self) -> str:
        """Of the edited objects that a GitOps tool manages."""
        if not self.assessment:
            return ""
        managed = {harm.object for harm in self.assessment.verdict.harms if harm.code == "gitops"}
        manifests = [
            HANDLERS[operation.kind].manifest(self.request.cluster, operation.name, operation.after)
            for operation in self.assessment.operations
            if operation.name in managed and operation.after
        ]
        return dump(manifests)


def edit(
    request: ClusterRequest,
    operations: Callable[[], list[Operation]],
    done: Callable[[], str],
    review_template: str = "changes/review.html",
    **fields: Any,
) -> Attempt:
    """Preview for a GET or for htmx. Save for any other POST, and then lead to the URL that `done` gives.

    An editor with messages beside its fields names a `review_template` that includes the default one and swaps them
    out of band.
    """
    attempt = Attempt.of(request, operations)
    if request.headers.get("HX-Request"):
        attempt.response = render(request, review_template, {"attempt": attempt})
    elif request.method == "POST":
        save(attempt, done, **fields)
    return attempt


def save(attempt: Attempt, done: Callable[[], str], **fields: Any) -> None:
    """Make the change of an attempt that has no errors. That gives it a response, or else says why not."""
    request = attempt.request
    if not attempt.assessment or attempt.errors:
        return
    fields |= {"reason": request.POST.get("reason", "").strip(), "propose": "propose" in request.POST}
    try:
        change = submit(attempt.assessment, confirm=attempt.confirmed, source=Change.Source.CONSOLE, **fields)
        attempt.response = after_saving(request, change, done())
    except Invalid as invalid:
        if invalid.problems != attempt.assessment.verdict.harms:
            attempt.errors = invalid.problems


def after_saving(request: ClusterRequest, change: Change | None, done: str) -> HttpResponse:
    if change is None:
        messages.info(request, "There was nothing to change.")
        return redirect(done)
    wait_for(change, PAGE_WAIT_SECONDS)
    if change.state == Change.State.APPLIED and change.shown:
        messages.success(request, f"Saved. The cluster has it, as change {change.pk}.")
        return redirect(done)
    return redirect("change", request.cluster.name, change.pk)
