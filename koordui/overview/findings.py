from koordui.accounts.access import Access
from koordui.changes import findings as changes
from koordui.cluster.models import Cluster
from koordui.web.findings import Finding
from noderesources import findings as nodes
from quotas import findings as quotas


def ranked(access: Access, cluster: Cluster) -> list[Finding]:
    """The worst first. Counts do not rank them, so that rows stay put while figures move."""
    found = [finding for app in (quotas, nodes, changes) for finding in app.findings(access, cluster)]
    return sorted(found, key=lambda finding: finding.severity)
