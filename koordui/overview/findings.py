from koordui.accounts.access import Access
from koordui.changes import findings as changes
from koordui.cluster.models import Cluster
from koordui.web.findings import Finding
from noderesources import findings as nodes
from quotas import findings as quotas


def all_findings(access: Access, cluster: Cluster) -> list[Finding]:
    """The findings of every app, with the most severe first. Counts are ignored, so that rows keep their order."""
    found = [finding for app in (quotas, nodes, changes) for finding in app.findings(access, cluster)]
    return sorted(found, key=lambda finding: finding.severity)
