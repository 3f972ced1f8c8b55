"""Template tags for changes, loans, schedules and pins. Every template can use them without loading them."""

from datetime import datetime, tzinfo
from itertools import islice
from typing import Any

from django import template
from django.template import RequestContext
from django.utils import timezone
from django.utils.html import format_html

from koordui.accounts.access import access_of
from koordui.audit.models import AuditEntry
from koordui.changes import loans
from koordui.changes.handlers import HANDLERS, differences_of
from koordui.changes.merge import Difference
from koordui.changes.models import Change, LentObject, Pin, Schedule
from koordui.changes.operations import Operation
from koordui.changes.permissions import visible_changes
from koordui.changes.schedules.summary import edits_of
from koordui.core.quantity import UNIT, QuantityError, parse_quantity
from koordui.core.resources import RENAMES
from koordui.core.units import humanize, unit_of, whole_unit
from koordui.core.weekly import Window
from koordui.core.zones import zone_names

register = template.Library()

SHOWN_OPERATIONS, SHOWN_WINDOWS = 50, 7
_DECISIONS = {
    "approve": "Approved by",
    "decline": "Declined by",
    "cancel": "Cancelled by",
    "extend": "End changed by",
    "keep": "Kept by",
    "expire": "Loan ended by",
}
_STATES = {
    Change.State.PROPOSED: ("warn", "Awaiting approval"),
    Change.State.DECLINED: ("", "Declined"),
    Change.State.SCHEDULED: ("info", "Scheduled"),
    Change.State.QUEUED: ("info", "Queued"),
    Change.State.APPLYING: ("info", "Applying"),
    Change.State.APPLIED: ("ok", "Applied"),
    Change.State.CONFLICT: ("bad", "Conflict"),
    Change.State.FAILED: ("bad", "Failed"),
    Change.State.PARTIAL: ("bad", "Partly applied"),
    Change.State.CANCELLED: ("", "Cancelled"),
}
_SCHEDULE_STATES = {
    Schedule.State.PROPOSED: ("warn", "Awaiting approval"),
    Schedule.State.DECLINED: ("", "Declined"),
    Schedule.State.ACTIVE: ("ok", "Active"),
    Schedule.State.PAUSED: ("", "Paused"),
    Schedule.State.SUSPENDED: ("bad", "Suspended"),
    Schedule.State.OBSOLETE: ("bad", "Obsolete"),
}


@register.filter
def state_badge(state: Change.State) -> str:
    return format_html('<span class="badge {}">{}</span>', *_STATES[state])


@register.filter
def decision_label(decision: AuditEntry) -> str:
    verb = decision.action.removeprefix("change.")
    return "Undo failed" if decision.outcome == "failed" else _DECISIONS.get(verb, verb.capitalize())


@register.filter
def as_cards(value: str, field: str) -> str:
    """Follows a field's value. For a GPU resource that counts in hundredths, it is such as `` (2.5 cards)``."""
    side, _, name = field.partition(".")
    resource = RENAMES.get(name, name)
    if side not in ("min", "max", "shared_weight") or unit_of(resource) != "cards" or whole_unit(resource) == UNIT:
        return ""
    try:
        return format_html(' <span class="muted nowrap">({})</span>', humanize(parse_quantity(value), resource))
    except QuantityError:
        return ""


@register.inclusion_tag("changes/parts/operations.html", takes_context=True)
def operation_cards(context: RequestContext, operations: list[Operation]) -> dict[str, Any]:
    """A card for each of the first operations, with the fields that it changes."""
    cluster, shown = context["cluster"].name, operations[:SHOWN_OPERATIONS]
    if operations and (own_template := HANDLERS[operations[0].kind].operations_template):
        return {"own_template": own_template, "operations": operations, "cluster": context["cluster"]}
    # A quota that is yet to be created has no page, and its name may not even be valid in a URL.
    urls = [op.verb == "update" and HANDLERS[op.kind].url(cluster, op.name) for op in shown]
    cards = list(zip(shown, urls, map(differences_of, shown), strict=True))
    return {"cards": cards, "total": len(operations)}


@register.inclusion_tag("changes/parts/pin_button.html", takes_context=True)
def pin_button(context: RequestContext, kind: str, name: str) -> dict[str, Any]:
    cluster, can = context["cluster"], context["can"]
    pin = Pin.objects.filter(cluster=cluster, kind=kind, name=name).first() if can["view_cluster"] else None
    return {"cluster": cluster, "can": can, "kind": kind, "name": name, "pin": pin}


@register.inclusion_tag("changes/parts/loan_notice.html", takes_context=True)
def loan_notice(context: RequestContext, kind: str, name: str) -> dict[str, Any]:
    """Describes the running loans of an object. It links only to those changes that the reader may see."""
    cluster, access = context["cluster"], access_of(context["request"])
    rows = LentObject.objects.filter(change__cluster=cluster, kind=kind, name=name).select_related("change")
    lent = list(rows.defer("change__operations").order_by("pk"))
    readable = (
        visible_changes(access, cluster).filter(pk__in=[row.change_id for row in lent]).values_list("pk", flat=True)
    )
    ends = [
        {
            "time": together[0].expires_at,
            "stuck": any(loan.loan == Change.Loan.STUCK for loan in together),
            "readable": [loan.pk for loan in together if loan.pk in readable],
            "verb": ending.verb if ending.before or ending.after else "update",
            "fields": _lent_fields(ending, context["can"]["view_cluster"]),
        }
        for together, ending in (loans.schedule(lent) if lent else ())
    ]
    return {"cluster": cluster, "name": name, "ends": ends}


def _lent_fields(ending: Operation, sees_all: bool) -> list[Difference]:
    """The end of a loan can move a quota back under a parent that the reader may not see."""
    fields = differences_of(ending)
    return [lent if sees_all or lent.field != "parent" else lent._replace(after="what it was") for lent in fields]


@register.filter
def schedule_badge(state: Schedule.State) -> str:
    return format_html('<span class="badge {}">{}</span>', *_SCHEDULE_STATES[state])


@register.filter
def wall_clock(time: datetime, zone: tzinfo) -> str:
    local = time.astimezone(zone)
    return f"{local:%a} {local.day} {local:%b, %H:%M}"


@register.filter
def next_windows(schedule: Schedule) -> list[tuple[Window, bool]]:
    """The first windows, each with whether it is open now."""
    now = timezone.now()
    return [(window, window.start == now) for window in islice(schedule.windows(now), SHOWN_WINDOWS)]


@register.inclusion_tag("changes/schedules/edits.html")
def edit_list(operations: list[Operation], relative: object, most: int) -> dict[str, Any]:
    edits = edits_of(operations[:most], bool(relative))
    return {"edits": edits[:most], "more": max(len(edits), len(operations)) > most}


@register.inclusion_tag("parts/time_zones.html")
def time_zones() -> dict[str, Any]:
    return {"zones": zone_names()}
