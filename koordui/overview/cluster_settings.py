"""Checking and saving a cluster's settings. The page and REST both call `plan_update`, then `SettingsUpdate.save`."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

from django.db import transaction
from django.urls import reverse

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import helm_pins
from koordui.changes.operations import Operation
from koordui.changes.submit import WAIT_SECONDS
from koordui.cluster.models import Cluster
from koordui.cluster.thread_limits import request_thread_limit
from koordui.cluster.workqueue import EVERYTHING, catch_up, enqueue
from koordui.core.digests import digest
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Problem, ValidationResult
from koordui.overview import resume_preview
from koordui.web.errors import RequestRefused
from koordui.web.idempotent_forms import set_result_url
from noderesources.reconcile import control_mode
from quotas.enforcement import switch as enforcement


@dataclass
class SettingsUpdate:
    cluster: Cluster
    fields: dict[str, Any]
    """The new values of the cluster's fields that change."""
    options: dict[str, Any] = field(default_factory=dict)
    """The overrides that change. None removes one."""
    validation: ValidationResult = field(default_factory=ValidationResult)
    preview: control_mode.ModePreview | None = None
    """What koordui would write to Nodes after the update."""
    budgets: enforcement.BudgetsPreview | None = None
    """The budgets that koordui would begin to enforce."""

    @property
    def switches_enforcement(self) -> bool:
        return "enforce_budgets" in self.fields

    @property
    def resumes(self) -> bool:
        return self.fields.get("held") is False

    @property
    def unfreezes(self) -> bool:
        return self.fields.get("frozen") is False

    @property
    def needs_review(self) -> bool:
        """Whether the page must show a preview first, because the update is refused or leads to writes."""
        writes = self.resumes or self.unfreezes or self.switches_enforcement or self.preview is not None
        return writes or bool(self.validation.errors)

    @property
    def button_label(self) -> str:
        if mode := self.fields.get("mode"):
            return f"Switch to {mode} mode"
        if self.switches_enforcement:
            return "Enforce budgets" if self.fields["enforce_budgets"] else "Stop enforcing budgets"
        if self.resumes or self.unfreezes:
            return "Resume" if self.resumes else "Unfreeze"
        return "Save options" if self.options else "Save"

    def details(self) -> dict[str, Any]:
        """What REST returns with a dry run, or with a refusal of unconfirmed harms."""
        preview = self.preview and self.preview.presented()
        previews = {"preview": preview, "enforcement": self.budgets and self.budgets.presented()}
        return {"harms": self.validation.harms, "warnings": self.validation.warnings, **previews}

    def check(self) -> None:
        if self.validation.errors:
            raise RequestRefused(409, self.validation.errors)

    def save(self, access: Access, confirm: bool, reason: str) -> None:
        self.check()
        if self.validation.harms and not confirm:
            raise RequestRefused(409, self.validation.harms, **self.details())
        if not self.fields:
            return
        cluster = self.cluster
        with transaction.atomic():
            # Another admin may have saved since the plan was made.
            cluster.refresh_from_db(from_queryset=Cluster.objects.select_for_update(no_key=True))
            if self.options:
                self.fields["overrides"] = _merged(cluster.overrides, self.options)
                enqueue(cluster, EVERYTHING)
                transaction.on_commit(self._reconcile)
            before = {name: getattr(cluster, name) for name in self.fields}
            if "mode" in self.fields:
                control_mode.switch(cluster, self.fields["mode"])
            cluster.update(**self.fields)
            if self.switches_enforcement:
                enforcement.switch(cluster, cluster.enforce_budgets)
            if not cluster.restore_after_helm:
                helm_pins.end_all(cluster)
            access.actor.record(
                "cluster.update",
                cluster=cluster.name,
                object=cluster.name,
                before=before,
                after=self.fields,
                reason=reason,
            )
            set_result_url(reverse("cluster-settings", args=[cluster.name]))

    def _reconcile(self) -> None:
        """Reconcile now, so that the next read shows the effect. If too many requests wait, a worker does it."""
        with request_thread_limit(self.cluster.pk) as may_wait:
            if may_wait:
                catch_up(self.cluster, EVERYTHING, WAIT_SECONDS)


def plan_update(access: Access, cluster: Cluster, wanted: dict[str, Any]) -> SettingsUpdate:
    """Work out what would change, and save nothing. In ``overrides``, None removes an option. Raises Invalid."""
    access.require(Role.ADMIN, cluster)
    overrides = wanted.get("overrides", {})
    typed = KoordinatorConfig().with_options(_merged({}, overrides)).options()
    options = {name: None if value is None else typed[name] for name, value in overrides.items()}
    options = {name: value for name, value in options.items() if value != cluster.overrides.get(name)}
    wanted = wanted | {"overrides": _merged(cluster.overrides, options)}
    fields = {name: value for name, value in wanted.items() if value != getattr(cluster, name)}
    # Switching off also removes a policy, or gates, that this database knows nothing of.
    if wanted.get("enforce_budgets") is False and enforcement.has_leftovers(cluster):
        fields["enforce_budgets"] = False
    update = SettingsUpdate(cluster, fields, options)
    _validate(update)
    return update


def _merged(overrides: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in (overrides | options).items() if value is not None}


def _validate(update: SettingsUpdate) -> None:
    cluster, validation = update.cluster, update.validation
    mode = update.fields.get("mode", cluster.mode)
    # The cluster as it will be. It keeps the old mode, because the preview of a switch starts from that.
    after = copy(cluster)
    after.assign(**update.fields | {"mode": cluster.mode})
    # Unfreezing a cluster that is on hold starts no writes. They are previewed when it is resumed.
    restarts = update.resumes or (update.unfreezes and not after.held)
    recomputes_nodes = mode == Cluster.Mode.CONTROL and update.options
    if mode != cluster.mode or recomputes_nodes or (restarts and control_mode.has_writes(cluster)):
        node_validation, update.preview = control_mode.preview(after, mode)
        validation.extend(node_validation)
    if mode != cluster.mode and after.frozen:
        message = f"Cluster {cluster.name} is frozen, and a change of mode writes to Nodes. Unfreeze it first."
        validation.errors.append(Problem("frozen", cluster.name, "mode", message))
    if restarts and not (cluster.synced and cluster.fresh):
        message = f"koordui's copy of {cluster.name} is not up to date, so it cannot yet show all that it would write."
        if update.resumes:
            validation.errors.append(Problem("not_synced", cluster.name, "held", f"{message} Try again once it is."))
        else:
            validation.warnings.append(Problem("not_synced", cluster.name, "frozen", message))
    if update.switches_enforcement and after.enforce_budgets:
        budget_validation, update.budgets = enforcement.preview_on(after)
        validation.extend(budget_validation)
    elif update.switches_enforcement:
        validation.extend(enforcement.preview_off(cluster))
    elif update.resumes:
        validation.harms += enforcement.writes_on_resume(cluster)
    operations: list[Operation] = []
    if restarts:
        writes, operations = resume_preview.due_writes(cluster)
        # A held cluster's database may be from a backup, which lacks the later unpins and kept loans.
        (validation.harms if update.resumes else validation.warnings).extend(writes)
    if update.resumes:
        validation.warnings += resume_preview.running_loans(cluster) + resume_preview.later_starts(cluster)
    validation.edit = digest([update.fields | {"overrides": update.options}, operations])
