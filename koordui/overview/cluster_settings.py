"""What an admin sets on a cluster, for the page and for REST alike."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

from django.db import transaction
from django.urls import reverse

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.submit import WAIT_SECONDS
from koordui.cluster.models import Cluster
from koordui.cluster.thread_limits import request_thread_limit
from koordui.cluster.workqueue import EVERYTHING, catch_up, enqueue
from koordui.core.digests import digest
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Problem, ValidationResult
from koordui.overview import pending_writes
from koordui.web.errors import RequestRefused
from koordui.web.idempotent_forms import set_result_url
from noderesources.reconcile import control_mode


@dataclass
class SettingsUpdate:
    cluster: Cluster
    fields: dict[str, Any]
    """The new values of those that change."""
    options: dict[str, Any] = field(default_factory=dict)
    """The overrides that change. None removes one."""
    verdict: ValidationResult = field(default_factory=ValidationResult)
    preview: control_mode.ModePreview | None = None
    """Of the Nodes that koordui would then write."""

    @property
    def resumes(self) -> bool:
        return self.fields.get("held") is False

    @property
    def thaws(self) -> bool:
        return self.fields.get("frozen") is False

    @property
    def needs_review(self) -> bool:
        """Whether it can make koordui write to the cluster."""
        return self.resumes or self.thaws or self.preview is not None or bool(self.verdict.errors)

    def details(self) -> dict[str, Any]:
        preview = self.preview and self.preview.presented()
        return {"harms": self.verdict.harms, "warnings": self.verdict.warnings, "preview": preview}

    def check(self) -> None:
        if self.verdict.errors:
            raise RequestRefused(409, self.verdict.errors)

    def make(self, access: Access, confirm: bool, reason: str) -> None:
        self.check()
        if self.verdict.harms and not confirm:
            raise RequestRefused(409, self.verdict.harms, **self.details())
        if not self.fields:
            return
        cluster = self.cluster
        with transaction.atomic():
            # Another admin may have saved since the plan was made.
            cluster.refresh_from_db(from_queryset=Cluster.objects.select_for_update(no_key=True))
            if self.options:
                self.fields["overrides"] = _merged(cluster.overrides, self.options)
                enqueue(cluster, EVERYTHING)
                transaction.on_commit(self._compute)
            before = {name: getattr(cluster, name) for name in self.fields}
            if "mode" in self.fields:
                control_mode.switch(cluster, self.fields["mode"])
            cluster.update(**self.fields)
            where = {"cluster": cluster.name, "object": cluster.name}
            access.actor.record("cluster.update", before=before, after=self.fields, reason=reason, **where)
            set_result_url(reverse("cluster-settings", args=[cluster.name]))

    def _compute(self) -> None:
        """So that the next read shows the effect. A worker does it if too many requests are waiting already."""
        with request_thread_limit(self.cluster.pk) as may_wait:
            if may_wait:
                catch_up(self.cluster, EVERYTHING, WAIT_SECONDS)


def plan(access: Access, cluster: Cluster, wanted: dict[str, Any]) -> SettingsUpdate:
    """Writes nothing. In ``overrides``, None removes an option. Raises Invalid."""
    access.require(Role.ADMIN, cluster)
    asked = wanted.get("overrides", {})
    typed = (
        KoordinatorConfig().with_options({name: value for name, value in asked.items() if value is not None}).options()
    )
    options = {name: None if value is None else typed[name] for name, value in asked.items()}
    options = {name: value for name, value in options.items() if value != cluster.overrides.get(name)}
    wanted = wanted | {"overrides": _merged(cluster.overrides, options)}
    fields = {name: value for name, value in wanted.items() if value != getattr(cluster, name)}
    update = SettingsUpdate(cluster, fields, options)
    _judge(update)
    return update


def _merged(overrides: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in (overrides | options).items() if value is not None}


def _judge(update: SettingsUpdate) -> None:
    cluster, verdict = update.cluster, update.verdict
    mode = update.fields.get("mode", cluster.mode)
    # As it will be, but for the mode, from which a switch starts.
    after = copy(cluster)
    after.assign(**update.fields | {"mode": cluster.mode})
    # Thawing a held cluster starts nothing: the preview then belongs to the resuming.
    restarts = update.resumes or (update.thaws and not after.held)
    new_figures = mode == Cluster.Mode.CONTROL and update.options
    if mode != cluster.mode or new_figures or (restarts and control_mode.has_writes(cluster)):
        nodes, update.preview = control_mode.preview(after, mode)
        verdict.extend(nodes)
    if mode != cluster.mode and after.frozen:
        message = f"Cluster {cluster.name} is frozen, and a change of mode writes to Nodes. Thaw it first."
        verdict.errors.append(Problem("frozen", cluster.name, "mode", message))
    if restarts and not (cluster.synced and cluster.fresh):
        message = f"koordui is not in step with {cluster.name}, so it cannot yet tell all that it would write there."
        if update.resumes:
            verdict.errors.append(Problem("not_synced", cluster.name, "held", f"{message} Resume once it is."))
        else:
            verdict.warnings.append(Problem("not_synced", cluster.name, "frozen", message))
    operations: list[Any] = []
    if restarts:
        writes, operations = pending_writes.waiting_writes(cluster)
        # A held cluster's database may be from a backup, which does not know what was unpinned or kept since.
        (verdict.harms if update.resumes else verdict.warnings).extend(writes)
    if update.resumes:
        verdict.warnings += pending_writes.running_loans(cluster)
    verdict.edit = digest([update.fields | {"overrides": update.options}, operations])
