"""The destinations that keep failing, for the overview."""

from collections.abc import Iterator

from django.urls import reverse

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.wording import listed
from koordui.notifications.models import Destination
from koordui.web.findings import Finding, FindingType, Severity

_FAILING = FindingType(
    "destinations_failing",
    Severity.WARN,
    "keeps failing",
    "keep failing",
    "koordui tries each message for a day, and then gives it up.",
)


def findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    if not access.has(Role.VIEWER, cluster):
        return
    if names := list(Destination.objects.failing(cluster).values_list("name", flat=True)):
        examples, page = "An admin of everything can see why", "notifications"
        if access.has(Role.ADMIN):
            examples, page = f"This affects {listed(names)}", "destinations"
        yield _FAILING.finding("notification destination", len(names), examples, reverse(page))
