"""The findings about GPUs that get past their quotas, for the overview and for a quota's page."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet
from django.urls import reverse

from koordui.accounts.access import quota_path
from koordui.accounts.models import Role
from koordui.core.grouping import grouped
from koordui.core.wording import listed
from koordui.web.findings import Finding, FindingType, Severity
from noderesources.engine.cards import humanize_cards
from quotas.engine.gpu_holes import Hole, HoleCode
from quotas.engine.records import SYSTEM
from quotas.models import GpuHole
from quotas.scope import QuotaScope

_TYPES: dict[HoleCode, FindingType] = {
    "gpu_not_offered": FindingType(
        "gpu_not_offered",
        Severity.BAD,
        "has pods that ask for shared GPUs, which no Node offers",
        "have pods that ask for shared GPUs, which no Node offers",
        "",
    ),
    "uncapped_gpu": FindingType(
        "uncapped_gpu",
        Severity.WARN,
        "does not limit a GPU resource that its pods use",
        "do not limit a GPU resource that their pods use",
        "",
    ),
    "gpu_cap_renamed": FindingType(
        "gpu_cap_renamed", Severity.WARN, "has a GPU max that has no effect", "have a GPU max that has no effect", ""
    ),
    "gpu_outside_quota": FindingType(
        "gpu_outside_quota", Severity.WARN, "holds GPUs outside any quota", "hold GPUs outside any quota", ""
    ),
    "gpu_other_scheduler": FindingType(
        "gpu_other_scheduler",
        Severity.WARN,
        "has GPU pods that skipped the quota check",
        "have GPU pods that skipped the quota check",
        "",
    ),
}
"""Each finding is explained by the words of its largest hole."""
_SHOWN_ON_PAGE = 5


def findings(scope: QuotaScope) -> Iterator[Finding]:
    by_code = grouped((hole.code, hole) for hole in _largest_first(scope.gpu_holes()))
    for code, finding_type in _TYPES.items():
        if holes := by_code.get(code):
            yield _finding(scope, finding_type, holes)


def _largest_first(rows: QuerySet[GpuHole]) -> list[Hole]:
    return sorted(rows.values_list("hole", flat=True), key=lambda hole: (-hole.cards, hole.quota, hole.subject))


def _finding(scope: QuotaScope, finding_type: FindingType, holes: list[Hole]) -> Finding:
    first, cluster = holes[0], scope.cluster.name
    noun = "namespace" if first.code == "gpu_outside_quota" else "quota"
    cards = grouped((hole.subject if noun == "namespace" else hole.quota or "no quota", hole.cards) for hole in holes)
    detail = f"{first.fact} {first.remedy}"
    if len(holes) > 1:
        names = listed(
            f"{name} ({humanize_cards(sum(parts))})" if any(parts) else name for name, parts in cards.items()
        )
        detail = f"This affects {names}. {detail}"
    url = reverse("pending" if first.code == "gpu_not_offered" else "pods", args=[cluster])
    if scope.linkable([first.quota]):
        url = reverse("quota", args=[cluster, first.quota], fragment="gpu-holes")
    title = finding_type.finding(noun, len(cards), "", url).title
    return Finding(first.code, finding_type.severity, len(cards), title, detail, url, *_remedy(scope, first))


def _remedy(scope: QuotaScope, hole: Hole) -> tuple[str, str]:
    """The text and URL of a link to the editor. A parent must get a key before its children, so it may lead there."""
    rows = scope.quotas().only("name", "path", "status")
    if not hole.missing_key or hole.quota == SYSTEM or not (quota := rows.filter(name=hole.quota).first()):
        return "", ""
    lacking = (row for row in rows.filter(name__in=quota.ancestors) if hole.missing_key not in row.max)
    top = min(lacking, key=lambda row: len(row.path), default=quota)
    # The editor of a subtree may not add a key to its top quota.
    if not scope.access.has(Role.EDITOR, scope.cluster, quota_path(top.ancestors)):
        return "", ""
    url = reverse("quota-edit", args=[scope.cluster.name, top.name], query={"all_gpu_names": "on"}, fragment="gpus")
    return f"Limit the GPUs of {top.name}", url


def page_context(scope: QuotaScope, name: str) -> dict[str, Any]:
    """For ``quotas/parts/gpu_holes.html``: the largest holes of a quota and its descendants."""
    holes = _largest_first(scope.gpu_holes().filter(scope.in_subtree(name)))
    shown = [(hole, *_remedy(scope, hole)) for hole in holes[:_SHOWN_ON_PAGE]]
    return {"gpu_holes": shown, "more_gpu_holes": len(holes) - len(shown)}
