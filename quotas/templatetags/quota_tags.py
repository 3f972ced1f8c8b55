"""Tags for the quota pages: ``{% load quota_tags %}``."""

from collections.abc import Iterator

from django import template
from django.template import RequestContext
from django.utils.html import format_html, format_html_join

from koordui.accounts.access import quota_path
from koordui.accounts.base_views import ClusterRequest
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.quantity import format_quantity, is_bytes
from koordui.core.resources import Resources
from koordui.core.units import UNLIMITED, by_importance, humanize, title_of, unit_of
from koordui.web.templatetags.common_tags import amount
from noderesources.engine.cards import CARD_NAMES, humanize_cards
from quotas.enforcement.models import EnforcementStatus
from quotas.engine import conditions
from quotas.engine.amounts import excess_over
from quotas.engine.records import BUILT_IN, ROOT, SYSTEM, is_users_key
from quotas.engine.start.claims import amounts_in_words
from quotas.engine.tree import PLACEMENT_RULES, PlacementRule
from quotas.models import Quota
from quotas.scope import QuotaScope

register = template.Library()

TERMS = {
    "min": (
        "What the quota has first claim to. Min that it leaves idle is lent to other quotas, and comes back only when "
        "their pods end or are evicted."
    ),
    "max": "The most that the quota can get, however much is idle elsewhere.",
    "request": "What the quota's running and pending pods ask for. A parent counts each child up to that child's max.",
    "runtime": "What the quota may use now: its request up to min, plus a share of what is idle, up to max.",
    "used": "What the quota's pods on nodes have requested. This is not measured load.",
}
_OFF_SCALE = 5
"""A max this many times larger than the other values is left off the bar, since they would be too small to see."""


@register.simple_tag
def term(name: str) -> str:
    """One of `TERMS`, with its definition on hover."""
    return format_html('<abbr title="{}">{}</abbr>', TERMS[name], name.capitalize())


@register.simple_tag
def term_definitions() -> str:
    return format_html_join("", "<dt>{}</dt><dd>{}</dd>", ((name.capitalize(), text) for name, text in TERMS.items()))


@register.filter
def wrap_at_slashes(name: str) -> str:
    """Lets a long name, such as ``nvidia.com/gpu`` or ``Job/train``, break after a slash."""
    *prefixes, last = name.split("/")
    return format_html("{}{}", format_html_join("", "{}/<wbr>", ((prefix,) for prefix in prefixes)), last)


@register.filter
def custom_labels(labels: dict[str, str]) -> list[tuple[str, str]]:
    """The labels that do not belong to Koordinator or another tool."""
    return [(key, value) for key, value in labels.items() if is_users_key(key)]


@register.filter
def placement_reason(rule: PlacementRule) -> str:
    return PLACEMENT_RULES[rule]


@register.filter
def column_unit(resource: str) -> str:
    """The unit that a heading can give for a whole column. There is none for memory, where each value has its own."""
    return "" if is_bytes(resource) else unit_of(resource)


@register.filter
def cards(count: int) -> str:
    """An amount of the GPU account as a bare number of cards."""
    return humanize_cards(count).split()[0]


@register.simple_tag
def usage_cells(quota: Quota, resource: str, unit: str = "") -> str:
    """The cells under ``quotas/parts/usage_headings.html``. If the heading gives the `unit`, the cells leave it out."""
    limited = resource in quota.max
    zero = 0 if limited else None
    values = (
        quota.used.get(resource, zero),
        quota.runtime.get(resource) if limited else None,
        quota.request.get(resource, zero),
        quota.min.get(resource),
        quota.max.get(resource),
    )
    bar = _usage_bar(quota, resource) if limited else format_html('<span class="muted small">{}</span>', "No limit")
    cells = format_html_join("", '<td class="num">{}</td>', ((_number(value, resource, unit),) for value in values))
    return format_html("<td>{}</td>{}", bar, cells)


def _number(value: int | None, resource: str, unit: str) -> str:
    if value is None or not unit:
        return amount(value, resource)
    number = humanize(value, resource).split()[0]
    return format_html('<span title="{}">{}</span>', format_quantity(value, resource), number)


def _usage_bar(quota: Quota, resource: str) -> str:
    """The scale always reaches what is used, so usage above max is never cut off."""
    used, non_preemptible = quota.used.get(resource, 0), quota.status.non_preemptible_used.get(resource, 0)
    minimum, maximum, runtime = quota.min.get(resource, 0), quota.max[resource], quota.runtime.get(resource)
    largest = max(used, minimum, runtime or 0, 0)
    off_scale = maximum >= UNLIMITED or 0 < largest * _OFF_SCALE < maximum
    scale = (largest * 5 / 4 if off_scale else max(largest, maximum)) or 1

    def percent(value: int) -> str:
        return f"{100 * max(value, 0) / scale:.2f}"

    allowed = min(used, max(maximum if runtime is None else runtime, 0))
    fixed = min(non_preemptible, allowed)
    own = allowed if runtime is None else max(min(minimum, allowed), fixed)
    segments = {"fixed": fixed, "own": own - fixed, "borrowed": allowed - own, "over": used - allowed}
    marks = {"runtime": runtime, "min": minimum or None, "max": None if off_scale else maximum}
    described = {
        "used": used,
        "non-preemptible": non_preemptible or None,
        "min": minimum,
        "runtime": runtime,
        "max": maximum,
    }
    widths = ((kind, percent(value)) for kind, value in segments.items() if value > 0)
    positions = ((kind, percent(value)) for kind, value in marks.items() if value is not None)
    return format_html(
        '<div class="usage-bar{0}" role="img" aria-label="{1}" title="{1}">{2}{3}</div>',
        " off-scale" if off_scale else "",
        ", ".join(f"{word} {humanize(value, resource)}" for word, value in described.items() if value is not None),
        format_html_join("", '<i class="{}" style="width:{}%"></i>', widths),
        format_html_join("", '<b class="{}" style="--at:{}%"></b>', positions),
    )


@register.simple_tag
def meter(used: int, limit: int) -> str:
    """Screen readers skip it, so use it only in a row that also gives both numbers."""
    percent = 100 if used > limit else 100 * used // max(limit, 1)
    tone = " bad" if used > limit else ""
    return format_html('<div class="meter{}" aria-hidden="true"><i style="width:{}%"></i></div>', tone, percent)


@register.simple_tag
def state_badges(quota: Quota, resource: str = "", filtered_state: str = "") -> str:
    """A badge for each state that the quota is in, worst first.

    In a table of one `resource`, most quotas lend something. So a row says that it lends, or that it borrows another
    resource, only if the table is filtered by that state.
    """
    badges = [("bad", "Others hold this part of its min", f"Owed {amounts_in_words(quota.owed)}")] if quota.owed else []
    for state, tone, label, amounts in _states(quota):
        if state == "lending" and not resource and not (amounts := _really_lent(quota, amounts)):
            continue
        several = len(CARD_NAMES.intersection(amounts)) > 1
        names = ("GPUs" if several and name in CARD_NAMES else title_of(name) for name in by_importance(amounts))
        titles = list(dict.fromkeys(names))
        if state not in ("borrowing", "lending"):
            text = label if list(amounts) in ([], [resource]) else f"{label}: {_first_few(titles)}"
        elif resource in amounts and state in ("borrowing", filtered_state):
            text = f"{label} {humanize(amounts[resource], resource)}"
        elif not resource or state == filtered_state:
            text = f"{label} {_first_few(titles)}"
        else:
            continue
        badges.append((tone, ", ".join(by_importance(amounts)), text))
    return format_html_join(" ", '<span class="badge {}" title="{}">{}</span>', badges)


def _really_lent(quota: Quota, lent: Resources) -> Resources:
    """A quota that uses its whole GPU min under one name lends no cards, although its min under the others is idle."""
    if all(name in lent for name, amount in quota.min.items() if amount and name in CARD_NAMES):
        return lent
    return {name: amount for name, amount in lent.items() if name not in CARD_NAMES}


def _states(quota: Quota) -> Iterator[tuple[str, str, str, Resources]]:
    """Each state with its tone, its label and the resources that it applies to."""
    if quota.defective:
        yield "defective", "bad", "Has a defect", {}
    if quota.over:
        limit, label = (quota.runtime, "Over runtime") if quota.runtime else (quota.max, "Over max")
        yield "over", "bad", label, excess_over(quota.used, limit)
    if quota.over_budget:
        yield "over_budget", "bad", "Over budget", {}
    if quota.starved:
        yield "starved", "warn", "Gets less than min", conditions.starved(quota.status)
    if quota.differs:
        yield "differs", "warn", "Scheduler differs", dict.fromkeys(conditions.runtime_mismatches(quota.status), 0)
    if quota.borrowing:
        yield "borrowing", "info", "Borrows", conditions.borrowing(quota.status)
    if quota.lending:
        yield "lending", "", "Lends", conditions.lending(quota.status)


def _first_few(titles: list[str]) -> str:
    return " and ".join(titles) if len(titles) <= 2 else f"{titles[0]}, {titles[1]} and {len(titles) - 2} more"


@register.simple_tag(takes_context=True)
def visible_ancestors(context: RequestContext, quota: Quota) -> list[str]:
    request: ClusterRequest = context["request"]
    return list(filter(QuotaScope(request.access, request.cluster).sees, quota.ancestors))


@register.simple_tag(takes_context=True)
def quota_permissions(context: RequestContext, quota: Quota) -> dict[str, bool]:
    """What the user may do to a quota. Nobody can edit the root or the system quota."""
    request: ClusterRequest = context["request"]
    editor, editable = request.access.has(Role.EDITOR, request.cluster, quota.path), quota.name not in (ROOT, SYSTEM)
    parent_editor = request.access.has(Role.EDITOR, request.cluster, quota_path(quota.ancestors))
    return {
        "edit": editor and editable,
        "propose": editable and not editor,
        "rebalance": editor and quota.is_parent,
        "delete": parent_editor and quota.name not in BUILT_IN,
    }


@register.filter
def gates_new_pods(cluster: Cluster) -> bool:
    return EnforcementStatus.of(cluster).gates_new_pods


@register.simple_tag
def release_outlook(cluster: Cluster) -> str:
    """What becomes of a gated pod that may go."""
    status = EnforcementStatus.of(cluster)
    if not status.working:
        return "It has room and budget, but koordui is not releasing pods now. The overview says why."
    if status.failed_pods:
        return "It has room and budget. If it keeps its gate, ask an admin: koordui fails to release some pods."
    return "It has room and budget, so koordui is about to lift its gate."
