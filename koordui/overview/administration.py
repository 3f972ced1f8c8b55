"""What an admin sets on a cluster, for the page and for REST alike."""

from dataclasses import dataclass, field
from typing import Any

from django.db import transaction

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.submit import WAIT_SECONDS
from koordui.cluster.computations import EVERYTHING, catch_up, mark
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem, Verdict
from koordui.core.setup import Setup
from koordui.web.errors import Refused
from noderesources.control import switch


@dataclass
class Update:
    cluster: Cluster
    fields: dict[str, Any]
    """The new values of those that change."""
    verdict: Verdict = field(default_factory=Verdict)
    preview: switch.ModePreview | None = None
    """Of a new mode."""

    def details(self) -> dict[str, Any]:
        preview = self.preview and self.preview.presented()
        return {"harms": self.verdict.harms, "warnings": self.verdict.warnings, "preview": preview}

    def check(self) -> None:
        if self.verdict.errors:
            raise Refused(409, self.verdict.errors)

    def make(self, access: Access, confirm: bool, reason: str) -> None:
        self.check()
        if self.verdict.harms and not confirm:
            raise Refused(409, self.verdict.harms, **self.details())
        if not self.fields:
            return
        cluster, before = self.cluster, {name: getattr(self.cluster, name) for name in self.fields}
        with transaction.atomic():
            if "mode" in self.fields:
                switch.switch(cluster, self.fields["mode"])
            cluster.update(**self.fields)
            if "overrides" in self.fields:
                mark(cluster, EVERYTHING)
            where = {"cluster": cluster.name, "object": cluster.name}
            access.actor.record("cluster.update", before=before, after=self.fields, reason=reason, **where)
        if "overrides" in self.fields:
            catch_up(cluster, EVERYTHING, WAIT_SECONDS)


def plan(access: Access, cluster: Cluster, wanted: dict[str, Any]) -> Update:
    """Writes nothing. In ``overrides``, None removes an option. Raises Invalid."""
    access.require(Role.ADMIN, cluster)
    if "overrides" in wanted:
        options = {
            name: value for name, value in (cluster.overrides | wanted["overrides"]).items() if value is not None
        }
        typed = Setup().with_options(options).options()
        wanted = wanted | {"overrides": {name: typed[name] for name in options}}
    update = Update(cluster, {name: value for name, value in wanted.items() if value != getattr(cluster, name)})
    if "mode" in update.fields:
        update.verdict, update.preview = switch.preview(cluster, update.fields["mode"])
        if wanted.get("frozen", cluster.frozen):
            message = f"Cluster {cluster.name} is frozen, and a change of mode writes to Nodes. Thaw it first."
            update.verdict.errors.append(Problem("frozen", cluster.name, "mode", message))
    return update
