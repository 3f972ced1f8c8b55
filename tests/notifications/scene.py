from django.utils import timezone

from koordui.cluster.models import Cluster
from koordui.notifications import delivery, events
from koordui.notifications.models import Destination, Event, Message
from tests import people

DESTINATIONS, OWN = "/api/v1/destinations/", "/api/v1/notifications/"
SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
HOOK = "/hook/hush-path?key=hush-query"


def add(api, **fields):
    response = api.post(DESTINATIONS, fields)
    assert response.status_code == 201, response.text
    return Destination.objects.get(pk=response.json()["id"])


def webhook(api, server, name="hook", **fields):
    fields = {"events": Event.values} | fields
    return add(api, name=name, kind="webhook", url=server.url + HOOK, secret=SECRET, **fields)


def mail_server(api, server):
    url = f"smtp://127.0.0.1:{server.port}"
    return add(api, name="mail", kind="smtp", url=url, address="koordui@example.com", domains=["example.com"])


def subscriber(name, role, **where):
    user = people.user(name, role, **where)
    response = people.rest(user).patch(OWN, {"address": f"{name}@example.com", "events": Event.values})
    assert response.status_code == 200, response.text
    return user


def collect():
    Cluster.objects.exclude(seen=None).update(seen=timezone.now())
    for cluster in Cluster.objects.all():
        events.collect(cluster)


def deliver(hurry=True):
    """What the sweep does, in this thread. With `hurry`, every pause and backoff is over."""
    collect()
    if hurry:
        Destination.objects.update(due=timezone.now())
        Message.objects.update(due=timezone.now())
    for lane in delivery.due_lanes():
        delivery.empty(lane)
