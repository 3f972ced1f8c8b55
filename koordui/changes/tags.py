"""Template tags of the write path, available everywhere."""

from typing import Any

from django import template
from django.template import RequestContext
from django.utils.html import format_html

from koordui.changes.models import Change, Pin

register = template.Library()

_STATES = {
    Change.State.PROPOSED: ("warn", "Awaiting approval"),
    Change.State.DECLINED: ("", "Declined"),
    Change.State.QUEUED: ("info", "Queued"),
    Change.State.APPLYING: ("info", "Applying"),
    Change.State.APPLIED: ("ok", "Applied"),
    Change.State.CONFLICT: ("bad", "Conflict"),
    Change.State.FAILED: ("bad", "Failed"),
    Change.State.PARTIAL: ("bad", "Partial"),
}


@register.filter
def state_badge(state: Change.State) -> str:
    return format_html('<span class="badge {}">{}</span>', *_STATES[state])


@register.inclusion_tag("changes/pin_button.html", takes_context=True)
def pin_button(context: RequestContext, kind: str, name: str) -> dict[str, Any]:
    cluster, can = context["cluster"], context["can"]
    pin = Pin.objects.filter(cluster=cluster, kind=kind, name=name).first() if can["view_cluster"] else None
    return {"cluster": cluster, "can": can, "kind": kind, "name": name, "pin": pin}
