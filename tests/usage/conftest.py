import csv
from datetime import datetime
from types import SimpleNamespace

import pytest

from koordui.usage import running_totals, sampling
from tests.people import API


def minute_of(text):
    """Takes a time with its offset, such as ``2026-10-01T00:00+02:00``."""
    return int(datetime.fromisoformat(text).timestamp() // 60)


class Clock:
    """The time as usage history sees it."""

    def __init__(self, cluster):
        self.cluster, self.minute = cluster, minute_of("2026-10-15T12:00Z")

    def set(self, text):
        self.minute = minute_of(text)

    def sample(self, start, minutes, step=3):
        """Samples the cluster as it is now, at `start` (or now) and for that many minutes after it."""
        first, levels = minute_of(start) if start else self.minute, sampling.levels(self.cluster)
        for self.minute in range(first, first + minutes + 1, step):
            sampling.store(self.cluster, self.minute, levels)


@pytest.fixture
def clock(cluster, monkeypatch):
    clock = Clock(cluster)
    monkeypatch.setattr(running_totals, "time", SimpleNamespace(time=lambda: clock.minute * 60))
    return clock


def set_prices(api, *prices, **settings):
    """Each price is a resource or ``gpu:MODEL``, its first day, its price and perhaps its borrowed price."""
    listed = [
        dict(zip(("resource", "model"), name.split(":"), strict=False))
        | dict(zip(("since", "price", "borrowed_price"), rest, strict=False))
        for name, *rest in prices
    ]
    response = api.patch(f"{API}/prices/?confirm=true", {"currency": "EUR", "prices": listed, **settings})
    assert response.status_code == 200, response.text


def csv_rows(client, path):
    return list(csv.DictReader(client.get(f"{API}/{path}").getvalue().decode().splitlines()))
