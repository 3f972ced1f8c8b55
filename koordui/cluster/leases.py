"""Locks in the database that free themselves when their holder dies."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.db import Error, connection
from django.utils import timezone

from koordui.cluster.models import Lease

log = logging.getLogger(__name__)

TERM = timedelta(seconds=15)


class LeaseLost(Exception):
    """Another process has taken over, so this one must write no more."""


class Held:
    def __init__(self, name: str) -> None:
        self.name = name
        self.holder = uuid.uuid4().hex
        self.released = threading.Event()

    def take(self) -> bool:
        now = timezone.now()
        lease, created = Lease.objects.get_or_create(
            name=self.name, defaults={"holder": self.holder, "expires": now + TERM}
        )
        free = Lease.objects.filter(name=self.name, expires__lte=now)
        return created or (lease.expires <= now and free.update(holder=self.holder, expires=now + TERM) == 1)

    def confirm(self) -> None:
        """Renew, or raise LeaseLost. Inside a transaction, this fences off a holder that was too slow."""
        if not Lease.objects.filter(name=self.name, holder=self.holder).update(expires=timezone.now() + TERM):
            raise LeaseLost(self.name)

    def keep(self) -> None:
        while not self.released.wait(TERM.total_seconds() / 3):
            try:
                self.confirm()
            except LeaseLost:
                return
            except Error as error:
                log.warning("Could not renew the lease %s: %s", self.name, error)
            finally:
                connection.close()

    def release(self) -> None:
        self.released.set()
        Lease.objects.filter(name=self.name, holder=self.holder).update(holder="", expires=timezone.now())


@contextmanager
def lease(name: str, wait: float = 0) -> Iterator[Held | None]:
    """Hold a lease for the length of the block. Gives None if someone else still has it after `wait` seconds."""
    held = Held(name)
    deadline = time.monotonic() + wait
    while not held.take():
        if time.monotonic() >= deadline:
            yield None
            return
        time.sleep(0.01)
    threading.Thread(target=held.keep, daemon=True).start()
    try:
        yield held
    finally:
        held.release()
