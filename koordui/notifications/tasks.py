"""Without a subscriber, each of these is a query or two, and imports nothing more."""

from celery import shared_task

from koordui.cluster.models import Cluster
from koordui.notifications import outbox
from koordui.notifications.models import Destination, Message


@shared_task
def sweep() -> None:
    try:
        if Destination.objects.subscribed().exists():
            from koordui.notifications import events

            for cluster in Cluster.objects.filter(configured=True):
                events.collect(cluster)
    finally:
        if Message.objects.exists():
            from koordui.notifications import delivery

            outbox.expire()
            delivery.start()


@shared_task
def check_findings() -> None:
    if Destination.objects.subscribed().exists():
        from koordui.notifications import finding_events

        finding_events.collect()
