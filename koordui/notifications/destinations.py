"""Managing destinations, for pages and REST alike. Each function checks its input and records what it did."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import validate_domain_name, validate_email
from django.db import IntegrityError, transaction
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from koordui.accounts.access import quota_paths
from koordui.accounts.models import QuotaIdentity
from koordui.audit.actors import Actor
from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from koordui.notifications import tasks
from koordui.notifications.channels import chat, invalid, mail, webhook
from koordui.notifications.credentials import Credentials, seal
from koordui.notifications.models import TEST, Destination, Event, Kind, Message, SeenFindings
from koordui.notifications.recipients import may_mail
from koordui.web.errors import RequestRefused

MAX_SHARED = 500
_SCOPE = ("cluster", "quota", "events")
FIELDS: dict[str, tuple[str, ...]] = {
    Kind.SMTP: ("url", "secret", "address", "domains"),
    Kind.EMAIL: ("address", *_SCOPE),
    Kind.SLACK: ("url", *_SCOPE),
    Kind.TEAMS: ("url", *_SCOPE),
    Kind.DINGTALK: ("url", "secret", *_SCOPE),
    Kind.FEISHU: ("url", *_SCOPE),
    Kind.WEBHOOK: ("url", "secret", *_SCOPE),
}
"""What each kind has besides its name and whether it is enabled."""


def with_outbox() -> QuerySet[Destination]:
    counts = {"waiting": Count("messages"), "testing": Count("messages", filter=Q(messages__event=TEST))}
    rows: QuerySet[Destination] = Destination.objects.annotate(**counts)
    return rows.select_related("cluster", "user").order_by("name")


def own(user: User) -> Destination:
    """It is not saved until the user first chooses something."""
    return with_outbox().filter(user=user).first() or Destination(kind=Kind.EMAIL, user=user)


def _audit_fields(destination: Destination) -> dict[str, object]:
    fields = {
        "name": destination.name,
        "kind": destination.kind,
        "address": destination.address,
        "domains": destination.domains,
        "cluster": destination.cluster and destination.cluster.name,
        "quota": destination.quota,
        "events": destination.events,
    }
    return {name: value for name, value in fields.items() if value} | {"enabled": destination.enabled}


def _record(by: Actor, destination: Destination, verb: str, **fields: Any) -> None:
    if destination.user:
        by.record(f"notifications.{verb}", object=destination.user.username, **fields)
    else:
        # A user may read the entries that are about their name, which cannot have a space.
        by.record(f"destination.{verb}", object=f"destination {destination.name}", **fields)


def save(by: Actor, destination: Destination, **fields: Any) -> None:
    """Creates or updates it. A field that is not given keeps its value, as do an empty `url` and `secret`."""
    allowed = ("address", "events") if destination.user else ("name", "enabled", *FIELDS[destination.kind])
    if extra := [name for name, value in fields.items() if name not in allowed and value]:
        raise invalid(extra[0], f"A destination of the kind {destination.kind} has no {extra[0]}.")
    before, sealed = _audit_fields(destination) if destination.pk else None, destination.sealed
    was_subscribed, address = destination.enabled and destination.events, destination.address
    for name in {"name", "enabled", "address"} & fields.keys():
        setattr(destination, name, fields[name])
    destination.events = [event for event in Event.values if event in fields.get("events", destination.events)]
    destination.domains = _domains(fields.get("domains", destination.domains))
    _set_scope(destination, fields)
    if "url" in allowed:
        _set_credentials(destination, Credentials(fields.get("url", ""), fields.get("secret", "")))
    _check(destination)
    changed = ["name", "enabled", "address", "domains", "events", "cluster", "quota_key", "sealed"]
    if not was_subscribed:
        destination.since = timezone.now()
        changed.append("since")
    if (destination.sealed, destination.address) != (sealed, address):
        destination.due, destination.last_attempt, destination.error, destination.failures = timezone.now(), None, "", 0
        changed += ["due", "last_attempt", "error", "failures"]
    after = _audit_fields(destination) | ({"url": "replaced"} if before and destination.sealed != sealed else {})
    try:
        with transaction.atomic():
            destination.save(update_fields=changed if before else None)
            if not destination.enabled:
                destination.messages.all().delete()
            if after != before:
                _record(by, destination, "update" if before else "create", before=before, after=after)
    except IntegrityError:
        raise RequestRefused.because(409, "duplicate", "Someone has just saved the same destination.") from None


def _domains(given: Iterable[str]) -> list[str]:
    domains = sorted({domain.lower().removeprefix("@") for domain in given})
    try:
        for domain in domains:
            validate_domain_name(domain)
    except ValidationError:
        raise invalid("domains", "Give domain names, such as example.com.") from None
    return domains


def _set_scope(destination: Destination, fields: dict[str, Any]) -> None:
    """While its names stay the same, it keeps meaning the same quota, even if another has taken the name."""
    stored = destination.cluster.name if destination.cluster else "", destination.quota
    name, quota = fields.get("cluster", stored[0]) or "", fields.get("quota", stored[1]) or ""
    if (name, quota) == stored:
        return
    cluster = Cluster.objects.filter(configured=True, name=name).first()
    if (name or quota) and not cluster:
        raise invalid("cluster", f"There is no cluster {name}." if name else "Name the quota's cluster.")
    if cluster and quota and (cluster.pk, quota) not in quota_paths([quota]):
        raise invalid("quota", f"There is no quota {quota} in {name}.")
    destination.cluster = cluster
    destination.quota_key = QuotaIdentity.of(cluster, quota).key if cluster and quota else ""


def _set_credentials(destination: Destination, credentials: Credentials) -> None:
    """They are replaced together, so that a stored password cannot be sent to a new host."""
    if not credentials.url:
        if credentials.secret or not destination.sealed:
            raise invalid("url", "Give the URL again with a new secret." if destination.sealed else "Give the URL.")
        return
    if destination.kind == Kind.SMTP:
        mail.parse(credentials)
    elif destination.kind == Kind.WEBHOOK:
        webhook.parse(credentials)
    else:
        chat.parse(destination.kind, credentials)
    destination.sealed = seal(credentials)


def _check(destination: Destination) -> None:
    server, address = Destination.objects.mail_server(), destination.address
    if destination.user and not address and not destination.events:
        return
    if destination.kind in (Kind.SMTP, Kind.EMAIL):
        try:
            # An address with quotes, % or ! can name a second domain.
            validate_email(address if re.fullmatch(r"[\w.+'-]+@[\w.-]+", address, re.ASCII) else "")
        except ValidationError:
            raise invalid("address", "Give one e-mail address, such as name@example.com.") from None
    if destination.user:
        if not server or not server.domains:
            raise invalid("address", "An admin must first set up a mail server, and allow the domain of your address.")
        if not may_mail(server, address):
            raise invalid("address", f"Use an address in one of these domains: {', '.join(server.domains)}.")
        return
    others = Destination.objects.shared().exclude(pk=destination.pk or 0)
    if not destination.name or not destination.name.isprintable():
        raise invalid("name", "Give a name, on one line.")
    if others.filter(name=destination.name).exists():
        raise RequestRefused.because(409, "duplicate", "Another destination has this name.", field="name")
    if destination.kind == Kind.SMTP and server and server != destination:
        raise RequestRefused.because(
            409, "duplicate", f"There already is a mail server, named {server}. Edit that one."
        )
    if destination.kind == Kind.EMAIL and not server and not destination.pk:
        raise invalid("address", "Add a mail server first.")
    if others.count() >= MAX_SHARED:
        raise invalid("", f"There can be {MAX_SHARED} destinations at most.")


@transaction.atomic
def delete(by: Actor, destination: Destination) -> None:
    _record(by, destination, "delete", before=_audit_fields(destination))
    destination.delete()


@transaction.atomic
def send_test(by: Actor, destination: Destination) -> None:
    """It is tried once and at once, even if the destination is waiting for its next retry."""
    rows = Destination.objects.filter(pk=destination.pk)
    if not destination.enabled:
        raise RequestRefused.because(409, "disabled", f"{destination} is switched off. Switch it on first.")
    if destination.kind == Kind.EMAIL:
        server = Destination.objects.filter(enabled=True).mail_server()
        if not server:
            raise RequestRefused.because(409, "no_mail_server", "There is no mail server, or it is switched off.")
        if destination.user and not may_mail(server, destination.address):
            raise RequestRefused.because(409, "no_address", "First save an address in one of the allowed domains.")
        rows = Destination.objects.filter(pk__in=[destination.pk, server.pk])
    rows.update(due=timezone.now())
    if not destination.messages.filter(event=TEST).exists():
        Message.objects.create(destination=destination, event=TEST)
    _record(by, destination, "test")
    transaction.on_commit(partial(wake, tasks.sweep))


def forget_past(by: Actor, keep_enabled: bool) -> list[str]:
    """After a restore, nothing from before it is sent. Returns messages for the operator."""
    Message.objects.all().delete()
    SeenFindings.objects.all().delete()
    Destination.objects.update(since=timezone.now())
    paused = [] if keep_enabled else list(Destination.objects.shared().filter(enabled=True))
    for destination in paused:
        Destination.objects.filter(pk=destination.pk).update(enabled=False)
        reason = "It may have been deleted or narrowed after the backup was taken."
        _record(by, destination, "update", before={"enabled": True}, after={"enabled": False}, reason=reason)
    note = "The destinations of notifications are switched off. Check each one, and switch it on again."
    return [note] if paused else []
