"""Tags for quota pages: ``{% load quota_tags %}``."""

from typing import Any, NamedTuple

from django import template
from django.template import RequestContext
from django.utils.html import format_html, format_html_join

from koordui.accounts.access import quota_path
from koordui.accounts.cluster_views import ClusterRequest
from koordui.accounts.models import Role
from koordui.core.quantity import format_quantity, is_bytes
from koordui.core.units import UNLIMITED, humanize, unit_of
from koordui.web.templatetags.common_tags import amount
from quotas.engine import conditions
from quotas.engine.amounts import excess_over
from quotas.engine.records import BUILT_IN, ROOT, SYSTEM, is_users_key
from quotas.engine.status import QuotaStatus
from quotas.engine.tree import PLACEMENT_RULES, PlacementRule
from quotas.models import Quota
from quotas.scope import QuotaScope

register = template.Library()

TERMS = {
    "min": "What the quota is guaranteed when it asks for it. Min that it leaves idle is lent to others.",
    "max": "The most that the quota can get, however much is idle elsewhere.",
    "request": "What its running and pending pods ask for. A parent counts each child up to that child's max.",
    "runtime": "What it may use now: its request up to min, plus a share of what is idle, up to max.",
    "used": "What its pods on nodes have requested. This is not measured load.",
}
_ROUTINE = ("borrowing", "lending")


@register.simple_tag
def term(name: str) -> str:
    return format_html('<abbr title="{}">{}</abbr>', TERMS[name], name.capitalize())


@register.simple_tag
def terms() -> str:
    return format_html_join("", "<dt>{}</dt><dd>{}</dd>", ((name.capitalize(), text) for name, text in TERMS.items()))


@register.filter
def short(resource: str) -> str:
    """A resource's name without Kubernetes' or Koordinator's own prefix."""
    return resource.removeprefix("kubernetes.io/").removeprefix("koordinator.sh/")


@register.filter
def parts(name: str) -> list[str]:
    return name.split("/")


@register.filter
def users_own(labels: dict[str, str]) -> list[tuple[str, str]]:
    return [(key, value) for key, value in labels.items() if is_users_key(key)]


@register.filter
def rule(name: PlacementRule) -> str:
    return PLACEMENT_RULES[name]


@register.filter
def counted_in(resource: str) -> str:
    """The unit that a heading can give for a whole column. Sizes vary in theirs."""
    return "" if is_bytes(resource) else unit_of(resource)


@register.simple_tag
def figure_cells(figures: QuotaStatus, resource: str, unit: str = "") -> str:
    """The cells under ``quotas/parts/usage_headings.html``, without the `unit` if the heading has it."""
    quota = figures.quota
    unasked = 0 if resource in quota.max else None
    used, request = figures.used.get(resource, unasked), figures.request.get(resource, unasked)
    runtime = figures.runtime.get(resource) if resource in quota.max else None
    values = used, runtime, request, quota.min.get(resource), quota.max.get(resource)
    cells = format_html_join("", '<td class="num">{}</td>', ((_number(each, resource, unit),) for each in values))
    return format_html("<td>{}</td>{}", _bar(figures, resource), cells)


def _number(value: int | None, resource: str, unit: str) -> str:
    if value is None or not unit:
        return amount(value, resource)
    return format_html(
        '<span title="{}">{}</span>', format_quantity(value, resource), humanize(value, resource).split()[0]
    )


@register.simple_tag
def meter(used: int, limit: int) -> str:
    """For a row that also gives both numbers."""
    percent = 100 if used > limit else 100 * used // max(limit, 1)
    tone = " bad" if used > limit else ""
    return format_html('<div class="meter{}" aria-hidden="true"><i style="width:{}%"></i></div>', tone, percent)


def _bar(figures: QuotaStatus, resource: str) -> str:
    if resource not in figures.quota.max:
        return format_html('<span class="muted small">Does not limit {}</span>', short(resource))
    shape = bar(figures, resource)
    return format_html(
        '<div class="usage-bar{0}" role="img" aria-label="{1}" title="{1}">{2}{3}</div>',
        " far" if shape.far else "",
        shape.description,
        format_html_join("", '<i class="{}" style="width:{}%"></i>', ((k, f"{w:.2f}") for k, w in shape.segments)),
        format_html_join("", '<b class="{}" style="--at:{}%"></b>', ((k, f"{at:.2f}") for k, at in shape.marks)),
    )


@register.simple_tag
def badges(row: Quota, resource: str = "", wanted: str = "") -> str:
    """Beside the figures of one `resource`, trouble with another is named, and its loans only if they are `wanted`."""
    shown = []
    for state, (tone, words, resources) in _badges(row).items():
        names = [short(name) for name in resources]
        if not names or resource in resources:
            shown.append((tone, ", ".join(names), words))
        elif not resource or state == wanted or state not in _ROUTINE:
            shown.append((tone, ", ".join(names), f"{words}: {names[0]}{f' +{len(names) - 1}' if names[1:] else ''}"))
    return format_html_join(" ", '<span class="badge {}" title="{}">{}</span>', shown)


@register.simple_tag(takes_context=True)
def standpoint(context: RequestContext, row: Quota) -> dict[str, Any]:
    """The ``ancestors`` of a quota that the reader sees, and what they may do to it."""
    request: ClusterRequest = context["request"]
    scope = QuotaScope(request.access, request.cluster)
    above = quota_path(row.ancestors)
    return {
        "ancestors": list(filter(scope.sees, row.ancestors)),
        "fixed": row.name in (ROOT, SYSTEM),
        "may_edit": scope.may_edit(row),
        "may_delete": row.name not in BUILT_IN and request.access.has(Role.EDITOR, request.cluster, above),
    }


_FAR = 5
"""A max this many times every other figure is left off the scale, since it would squeeze them out of sight."""


class Bar(NamedTuple):
    segments: list[tuple[str, float]]
    """Kinds of use and their widths in percent, from left to right."""
    marks: list[tuple[str, float]]
    far: bool
    description: str


def bar(figures: QuotaStatus, resource: str) -> Bar:
    """The scale always reaches what is used, so use beyond max is never clipped."""
    quota = figures.quota
    used, pinned = figures.used.get(resource, 0), figures.non_preemptible_used.get(resource, 0)
    least, most, runtime = quota.min.get(resource, 0), quota.max[resource], figures.runtime.get(resource)
    reach = max(used, least, runtime or 0, 0)
    far = most >= UNLIMITED or 0 < reach * _FAR < most
    scale = (reach * 5 / 4 if far else max(reach, most)) or 1
    within = min(used, max(most if runtime is None else runtime, 0))
    fixed = min(pinned, within)
    own = within if runtime is None else max(min(least, within), fixed)
    parts = {"fixed": fixed, "own": own - fixed, "borrowed": within - own, "over": used - within}
    marks = {"runtime": runtime, "min": least or None, "max": None if far else most}
    words = {"used": used, "non-preemptible": pinned or None, "min": least, "runtime": runtime, "max": most}
    return Bar(
        [(kind, 100 * amount / scale) for kind, amount in parts.items() if amount > 0],
        [(kind, 100 * max(amount, 0) / scale) for kind, amount in marks.items() if amount is not None],
        far,
        ", ".join(f"{word} {humanize(amount, resource)}" for word, amount in words.items() if amount is not None),
    )


class Badge(NamedTuple):
    tone: str
    words: str
    resources: list[str]


def _badges(row: Quota) -> dict[str, Badge]:
    """By state, worst first."""
    figures, found = row.status, {}
    if row.defective:
        found["defective"] = Badge("bad", "Defect", [])
    if row.over:
        limit, word = (figures.runtime, "runtime") if figures.runtime else (figures.quota.max, "max")
        found["over"] = Badge("bad", f"Over {word}", sorted(excess_over(figures.used, limit)))
    if row.starved:
        found["starved"] = Badge("warn", "Under min", sorted(conditions.starved(figures)))
    if row.differs:
        found["differs"] = Badge("warn", "Scheduler differs", conditions.runtime_mismatches(figures))
    if row.borrowing:
        found["borrowing"] = Badge("info", "Borrowing", sorted(conditions.borrowing(figures)))
    if row.lending:
        found["lending"] = Badge("", "Lending", sorted(conditions.lending(figures)))
    return found
