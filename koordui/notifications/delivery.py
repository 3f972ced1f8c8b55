"""Empties the outbox. A message is deleted only after it was sent, so a crash can repeat one but cannot lose one.

Each chat or webhook, and the mail server, sends on a thread of its own. While that thread waits for the network, it
holds no thread of the worker's pool and no database connection, so a slow destination delays nothing else.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial

from django.db import Error, connection, transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.urls import reverse
from django.utils import timezone

from koordui.notifications.channels import DeliveryError, Notice, chat, mail, webhook
from koordui.notifications.credentials import unseal
from koordui.notifications.models import TEST, Destination, Kind, Message
from koordui.notifications.notices import NotNow, RecentFindings, Writer, link
from koordui.notifications.recipients import may_mail

log = logging.getLogger(__name__)

FIRST_RETRY, LONGEST_RETRY = timedelta(seconds=10), timedelta(minutes=15)
PAUSE = timedelta(seconds=30)
"""People get one e-mail or chat message in this time at most. What happens meanwhile is merged into the next."""
CLAIM = timedelta(minutes=2)
"""If a worker dies while it sends, another tries again after this long."""
MAIL = 0
"""The lane of all e-mail. The lane of any other destination is its id."""

_running: set[int] = set()
_running_lock = threading.Lock()
_database_turns = threading.Semaphore(2)


@contextmanager
def _database() -> Iterator[None]:
    """However many destinations are due, only a few threads compute and hold a connection at once."""
    with _database_turns:
        try:
            yield
        finally:
            if not connection.in_atomic_block:
                connection.close()


def _is_due(now: datetime) -> Q:
    """A time far in the future was stored before the clock was set back."""
    return Q(due__lte=now) | Q(due__gt=now + 2 * LONGEST_RETRY)


def _due() -> QuerySet[Destination]:
    """Someone is watching for the result of a test, so those come first."""
    now = timezone.now()
    waiting = Message.objects.filter(_is_due(now), destination=OuterRef("pk"))
    return Destination.objects.filter(_is_due(now), Exists(waiting), enabled=True).order_by(
        ~Exists(waiting.filter(event=TEST)), "due"
    )


def due_lanes() -> set[int]:
    return {MAIL if kind in (Kind.SMTP, Kind.EMAIL) else pk for pk, kind in _due().values_list("pk", "kind")}


def start() -> None:
    lanes = due_lanes()
    with _running_lock:
        for lane in lanes - _running:
            threading.Thread(target=_run, args=[lane], name=f"notifications-{lane}", daemon=True).start()
            _running.add(lane)


def _run(lane: int) -> None:
    try:
        empty(lane)
    except Error as error:
        log.warning("The database is unavailable, so notifications wait: %s", error)
    finally:
        with _running_lock:
            _running.discard(lane)


def empty(lane: int) -> None:
    findings: RecentFindings = {}
    while _deliver_next(lane, findings):
        pass


def _deliver_next(lane: int, findings: RecentFindings) -> bool:
    """Returns whether there may be more to send."""
    with _database():
        due, server = _due().filter(pk=lane), None
        if lane == MAIL:
            usable = Destination.objects.filter(_is_due(timezone.now()), enabled=True)
            if not (server := usable.mail_server()):
                return False
            due = _due().filter(kind__in=(Kind.SMTP, Kind.EMAIL))
        if not (destination := due.select_related("user", "cluster").first()):
            return False
        claimed = timezone.now() + CLAIM
        if not Destination.objects.filter(pk=destination.pk, due=destination.due).update(due=claimed):
            return True
        destination.due = claimed
        if not (notices := _write(destination, server, findings)):
            Destination.objects.filter(pk=destination.pk, due=claimed).update(due=timezone.now())
            return True
    error = _attempt(partial(_send, destination, server, list(notices.values())))
    with _database(), transaction.atomic():
        _record(destination, server, notices, error)
    return True


def _write(destination: Destination, server: Destination | None, findings: RecentFindings) -> dict[int, Notice]:
    """The notices for one attempt, by the id of their message. A test goes alone, and a webhook gets one at a time."""
    notices: dict[int, Notice] = {}
    writer, allowed = Writer(destination, findings), not destination.user or may_mail(server, destination.address)
    waiting = destination.messages.filter(_is_due(timezone.now())).order_by("due", "pk")
    postponed, obsolete = [], []
    for message in waiting.filter(event=TEST) or waiting:
        try:
            notice = writer.notice(message) if allowed else None
        except NotNow:
            postponed.append(message.pk)
        except Error:
            raise
        except Exception:
            log.exception("The notification about %s cannot be written", message)
            obsolete.append(message.pk)
        else:
            if not notice:
                obsolete.append(message.pk)
                continue
            notices[message.pk] = notice
            if destination.kind == Kind.WEBHOOK:
                break
    Message.objects.filter(pk__in=postponed).update(due=timezone.now() + PAUSE)
    Message.objects.filter(pk__in=obsolete).delete()
    return notices


def _send(destination: Destination, server: Destination | None, notices: list[Notice]) -> None:
    if server:
        footer = f"An admin of koordui has subscribed this address, as the destination {destination.name}."
        if destination.user:
            footer = f"The koordui user {destination.user} chose these messages. {link(reverse('notifications'))}"
        mail.send(unseal(server.sealed), server.address, destination.address, notices, footer)
    elif destination.kind == Kind.WEBHOOK:
        webhook.send(unseal(destination.sealed), notices[0])
    else:
        chat.send(destination.kind, unseal(destination.sealed), notices)


def _attempt(send: Callable[[], None]) -> DeliveryError | None:
    try:
        send()
    except DeliveryError as error:
        return error
    except Exception as error:
        # Its message could hold the URL.
        return DeliveryError(f"Sending failed unexpectedly, with {type(error).__name__}.")
    return None


def _record(
    destination: Destination, server: Destination | None, notices: dict[int, Notice], error: DeliveryError | None
) -> None:
    sent, is_test = Message.objects.filter(pk__in=notices), any(one.event == TEST for one in notices.values())
    if not error or is_test:
        sent.delete()
    else:
        # To the back of the queue, so that one message which a webhook always refuses does not block the others.
        sent.update(due=timezone.now())
    if error:
        log.warning("A notification could not be sent to %s: %s", destination, error)
    if server and server != destination:
        server_error = None if isinstance(error, mail.RecipientError) else error
        _store_result(server, server_error, timedelta())
        if server_error:
            # The server's backoff holds all e-mail back, and this address is not at fault.
            result = {"due": timezone.now(), "last_attempt": timezone.now(), "error": str(error)}
            Destination.objects.filter(pk=destination.pk).update(**result)
            return
    merges = destination.kind not in (Kind.WEBHOOK, Kind.SMTP) and not is_test
    _store_result(destination, error, PAUSE if merges else timedelta())


def _store_result(destination: Destination, error: DeliveryError | None, pause: timedelta) -> None:
    """If an admin has changed the URL meanwhile, the result is about the old one, and is not stored."""
    now, failures = timezone.now(), destination.failures + 1 if error else 0
    if error:
        pause = min(FIRST_RETRY * 2 ** min(destination.failures, 10), LONGEST_RETRY)
    row = Destination.objects.filter(pk=destination.pk, sealed=destination.sealed, address=destination.address)
    row.update(last_attempt=now, error=str(error or ""), failures=failures)
    # A test that was asked for meanwhile has moved the time, and should not wait.
    row.filter(due=destination.due).update(due=now + pause)
