"""Makes a write only once, however often it is sent. The first request makes it, and the others get its response.

The response is encrypted with the request's own key, of which only a digest is stored, so the database reveals no
secret. Even so, a response that holds a secret is kept only for a few minutes.
"""

import time
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate

from cryptography.fernet import Fernet
from django.contrib.auth.models import User
from django.db.models.functions import Length
from django.utils import timezone
from django.utils.crypto import salted_hmac

from koordui.cluster.thread_limits import request_thread_limit
from koordui.web.errors import RequestRefused
from koordui.web.models import IdempotentRequest

RESPONSE_DUE_AFTER = timedelta(seconds=5)
"""After this long, a repeated request goes to the first one's `location`, and no longer waits for its response."""
ABANDONED_AFTER = timedelta(minutes=2)
"""A request that has no response or location after this long died with its process."""
WAIT_SECONDS = 30
MAX_PER_USER = 1000
MAX_BYTES_PER_USER = 8 * 2**20
_NO_CLUSTER = 0


def digest(purpose: str, value: str | bytes) -> str:
    return salted_hmac(f"koordui.submission.{purpose}", value, algorithm="sha256").hexdigest()


@dataclass
class RequestLock:
    stored: IdempotentRequest
    cipher: Fernet

    @property
    def response(self) -> bytes | None:
        """The first request's response. With no response and no location, the caller must make the write."""
        return zlib.decompress(self.cipher.decrypt(self.stored.response)) if self.stored.response else None

    def save_response(self, response: bytes, redacted: bytes = b"") -> None:
        """If the response holds a secret, also give a `redacted` one, which replaces it after a few minutes."""
        self.stored.response = self._encrypted(response)
        self.stored.redacted_response = self._encrypted(redacted) if redacted else ""
        IdempotentRequest.objects.filter(pk=self.stored.pk).update(
            response=self.stored.response, redacted_response=self.stored.redacted_response
        )
        _trim(self.stored.user)

    def _encrypted(self, response: bytes) -> str:
        return self.cipher.encrypt(zlib.compress(response)).decode()

    def forget(self) -> None:
        IdempotentRequest.objects.filter(pk=self.stored.pk).delete()

    def forget_others(self) -> None:
        """Delete the user's other finished requests that have this fingerprint."""
        alike = IdempotentRequest.objects.filter(user=self.stored.user, fingerprint=self.stored.fingerprint)
        alike.exclude(pk=self.stored.pk).exclude(response="").delete()


@contextmanager
def lock_request(user: User, key: str, fingerprint: str) -> Iterator[RequestLock]:
    """Wait while another request makes the write. If the block saves no response, it can be sent again."""
    key = f"{user.pk} {key}"
    stored = _create_or_wait(user, digest("key", key), digest("fingerprint", fingerprint))
    lock = RequestLock(stored, Fernet(urlsafe_b64encode(bytes.fromhex(digest("cipher", key)))))
    try:
        yield lock
    finally:
        if not (stored.response or stored.location):
            lock.forget()


def _create_or_wait(user: User, key: str, fingerprint: str) -> IdempotentRequest:
    deadline = time.monotonic() + WAIT_SECONDS
    earlier = IdempotentRequest.objects.filter(key=key)
    # A timer does this for all requests. It is repeated here so that no secret is returned late if the timer is down.
    earlier.expire()
    earlier.filter(response="", location="", created__lt=timezone.now() - ABANDONED_AFTER).delete()
    while True:
        stored, first = IdempotentRequest.objects.get_or_create(
            key=key, defaults={"user": user, "fingerprint": fingerprint}
        )
        if stored.fingerprint != fingerprint:
            raise key_reused()
        overdue = timezone.now() > stored.created + RESPONSE_DUE_AFTER
        if first or stored.response or (stored.location and overdue):
            return stored
        with request_thread_limit(_NO_CLUSTER) as may_wait:
            if not may_wait or time.monotonic() > deadline:
                message = "The same request was sent before, and is still in progress. Try again shortly."
                raise RequestRefused.because(409, "in_progress", message)
            time.sleep(0.1)


def key_reused() -> RequestRefused:
    return RequestRefused.because(409, "key_reused", "This Idempotency-Key was already used for another request.")


def _trim(user: User) -> None:
    """Delete the user's oldest responses that are over the limits."""
    finished = IdempotentRequest.objects.filter(user=user).exclude(response="").order_by("-pk")
    sizes = dict(finished.values_list("pk", Length("response")))
    for newer, (pk, newer_bytes) in enumerate(zip(sizes, accumulate(sizes.values(), initial=0), strict=False)):
        if newer >= MAX_PER_USER or newer_bytes >= MAX_BYTES_PER_USER:
            finished.filter(pk__lte=pk).delete()
            return
