"""Times and weekly schedules, counted in hours from now."""

from datetime import timedelta

from django.utils import timezone

from tests.people import API


def later(hours):
    return f"{timezone.now() + timedelta(hours=hours):%Y-%m-%dT%H:%M:%SZ}"


def window(start, end):
    """A daily window in UTC, between whole hours."""
    now = timezone.now()
    return f"daily {now + timedelta(hours=start):%H}:00-{now + timedelta(hours=end):%H}:00"


def repeat(client, *operations, query="", **fields):
    """Creates a schedule. By default its window is open now."""
    body = {"operations": operations, "weekly": window(-1, 2), "time_zone": "UTC"} | fields
    return client.post(f"{API}/schedules/?{query}", body)
