"""Locks in the database that are released when their holder dies.

A clock can be set back or forward, and two machines' clocks can differ. So, as with Kubernetes' own Leases, a holder
counts as dead only after another process has seen its lease go unrenewed for a while.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.conf import settings
from django.db import Error, connection
from django.utils import timezone

from koordui.cluster.models import Lease

log = logging.getLogger(__name__)

TERM = timedelta(seconds=settings.LEASE_SECONDS)

_sightings: dict[tuple[str, datetime], float] = {}
"""When this process first saw each pair of holder and expiry, by the monotonic clock."""


class LeaseLost(Exception):
    """Another process has taken the lease, so this one must stop writing."""


def _abandoned(lease: Lease) -> bool:
    now, term = time.monotonic(), TERM.total_seconds()
    unrenewed = now - _sightings.setdefault((lease.holder, lease.expires), now)
    for sighting, seen in _sightings.copy().items():
        if now - seen > 100 * term:
            _sightings.pop(sighting, None)
    # A live holder renews three times a term, so half a term is enough if the lease has also expired.
    return not lease.holder or unrenewed >= (term / 2 if lease.expires <= timezone.now() else term)


class HeldLease:
    def __init__(self, name: str) -> None:
        self.name = name
        self.holder = uuid.uuid4().hex
        self.released = threading.Event()

    def acquire(self) -> bool:
        row, expires = Lease.objects.filter(name=self.name), timezone.now() + TERM
        if not (lease := row.first()):
            Lease.objects.bulk_create([Lease(self.name, self.holder, expires)], ignore_conflicts=True)
            return row.filter(holder=self.holder).exists()
        unchanged = row.filter(holder=lease.holder, expires=lease.expires)
        return _abandoned(lease) and unchanged.update(holder=self.holder, expires=expires) == 1

    def renew(self) -> None:
        """Raises LeaseLost if the lease was taken. In a transaction, that stops a former holder's writes."""
        if not Lease.objects.filter(name=self.name, holder=self.holder).update(expires=timezone.now() + TERM):
            raise LeaseLost(self.name)

    def keep_renewing(self) -> None:
        while not self.released.wait(TERM.total_seconds() / 3):
            try:
                self.renew()
            except LeaseLost:
                return
            except Error as error:
                log.warning("Could not renew the lease %s: %s", self.name, error)
            finally:
                connection.close()

    def release(self) -> None:
        self.released.set()
        Lease.objects.filter(name=self.name, holder=self.holder).delete()


@contextmanager
def lease(name: str, wait: float = 0) -> Iterator[HeldLease | None]:
    """Hold a lease for the length of the block. Yields None if another holder still has it after `wait` seconds."""
    own_lease = HeldLease(name)
    deadline = time.monotonic() + wait
    while not own_lease.acquire():
        if time.monotonic() >= deadline:
            yield None
            return
        time.sleep(0.01)
    threading.Thread(target=own_lease.keep_renewing, daemon=True).start()
    try:
        yield own_lease
    finally:
        own_lease.release()
