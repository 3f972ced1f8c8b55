"""Adding to the outbox, and keeping it small."""

from collections.abc import Sequence

from django.db.models import Count, F
from django.utils import timezone

from koordui.notifications.models import KEPT_FOR, Destination, Message

MAX_PER_DESTINATION = 200


def add(messages: Sequence[Message]) -> None:
    """A message that is already waiting is not added again. Call it in a transaction."""
    if not messages:
        return
    Message.objects.bulk_create(messages, batch_size=500, ignore_conflicts=True)
    sizes = Message.objects.values("destination").annotate(size=Count("pk")).filter(size__gt=MAX_PER_DESTINATION)
    for destination in list(sizes.values_list("destination", flat=True)):
        waiting = Message.objects.filter(destination=destination)
        _drop(destination, pk__lte=waiting.order_by("-pk").values_list("pk", flat=True)[MAX_PER_DESTINATION])


def expire() -> None:
    oldest = timezone.now() - KEPT_FOR
    for destination in set(Message.objects.filter(created__lt=oldest).values_list("destination", flat=True)):
        _drop(destination, created__lt=oldest)


def _drop(destination: int, **which: object) -> None:
    count, _ = Message.objects.filter(destination=destination, **which).delete()
    Destination.objects.filter(pk=destination).update(dropped=F("dropped") + count)
