from collections.abc import Iterator

from django.urls import reverse

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import findings as changes
from koordui.changes.schedules import findings as schedules
from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped
from koordui.web.findings import SOURCES, Finding, Severity
from noderesources import findings as nodes
from quotas import findings as quotas
from quotas.enforcement import findings as budgets

_DETECTION_TITLES = {
    "scheduler_restart_pending": (Severity.WARN, "koord-scheduler needs a restart to use its edited configuration"),
    "scheduler_restart_standby": (Severity.WARN, "A standby koord-scheduler has an earlier configuration"),
    "scheduler_restart_unseen": (Severity.WARN, "koord-scheduler may run a configuration that koordui never saw"),
    "scheduler_config_forbidden": (Severity.WARN, "koordui may not read koord-scheduler's configuration"),
    "config_map_unknown": (Severity.WARN, "koordui cannot tell which ConfigMap Koordinator reads"),
    "vendor_build": (Severity.INFO, "koord-manager is Alibaba's own build"),
}


def _detection_findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    notes = cluster.detection_notes if access.has(Role.VIEWER, cluster) else ()
    for code, messages in grouped((note.code, note.message) for note in notes).items():
        severity, title = _DETECTION_TITLES[code]
        url = reverse("cluster-settings", args=[cluster.name], fragment="installation")
        yield Finding(code, severity, len(messages), title, " ".join(messages), url)


def shown_findings(access: Access, cluster: Cluster) -> list[Finding]:
    """For the overview, which tells of an owed quota once. Scripts may look for either code, so REST has both."""
    found = all_findings(access, cluster)
    is_owed = any(finding.code == "quota_owed" for finding in found)
    return [finding for finding in found if not (is_owed and finding.code == "waiting_on_borrowed")]


def all_findings(access: Access, cluster: Cluster) -> list[Finding]:
    """The findings of every app, with the most severe first. Counts are ignored, so that rows keep their order."""
    found = [
        finding for app in (budgets, quotas, nodes, changes, schedules) for finding in app.findings(access, cluster)
    ]
    found += _detection_findings(access, cluster)
    found += [finding for source in SOURCES for finding in source(access, cluster)]
    return sorted(found, key=lambda finding: finding.severity)
