"""Making a write once, however often it is sent: the first request makes it, and the others get its answer.

The answer is encrypted with the write's own key, which is stored only as a digest. So the database reveals no secret.
Even so, an answer that holds one is kept only for minutes.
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
from django.db.models import F
from django.db.models.functions import Length
from django.utils import timezone
from django.utils.crypto import salted_hmac

from koordui.cluster.thread_limits import request_thread_limit
from koordui.web.errors import RequestRefused
from koordui.web.models import IdempotentRequest

KEPT_FOR = timedelta(hours=24)
SECRETS_KEPT_FOR = timedelta(minutes=5)
ANSWER_DUE_AFTER = timedelta(seconds=5)
"""From then on, the repeat of a write that has a location goes there, and waits no longer for the answer."""
ABANDONED_AFTER = timedelta(minutes=2)
"""A write that has no answer or location by then died with its process."""
WAIT_SECONDS = 30
MOST_PER_USER = 1000
MOST_BYTES_PER_USER = 8 * 2**20
_NO_CLUSTER = 0


def digest(purpose: str, value: str | bytes) -> str:
    return salted_hmac(f"koordui.submission.{purpose}", value, algorithm="sha256").hexdigest()


@dataclass
class RequestLock:
    submission: IdempotentRequest
    cipher: Fernet

    @property
    def response(self) -> bytes | None:
        """What the write was answered, if it was. With no answer and no location, the caller is to make it."""
        return zlib.decompress(self.cipher.decrypt(self.submission.response)) if self.submission.response else None

    def save_response(self, answer: bytes, later: bytes = b"") -> None:
        """If the answer holds a secret, give one for `later` that does not."""
        self.submission.response = self._encrypted(answer)
        answers = {"response": self.submission.response, "redacted_response": self._encrypted(later) if later else ""}
        IdempotentRequest.objects.filter(pk=self.submission.pk).update(**answers)
        _trim(self.submission.user)

    def _encrypted(self, answer: bytes) -> str:
        return self.cipher.encrypt(zlib.compress(answer)).decode()

    def forget(self) -> None:
        IdempotentRequest.objects.filter(pk=self.submission.pk).delete()

    def forget_others(self) -> None:
        """Forget the user's other answered writes that have this fingerprint."""
        alike = IdempotentRequest.objects.filter(user=self.submission.user, fingerprint=self.submission.fingerprint)
        alike.exclude(pk=self.submission.pk).exclude(response="").delete()


@contextmanager
def lock_request(user: User, key: str, fingerprint: str) -> Iterator[RequestLock]:
    """Wait while another request makes the write. If the block keeps no answer, the write can be sent again."""
    key = f"{user.pk} {key}"
    submission = _first_or_answered(user, digest("key", key), digest("fingerprint", fingerprint))
    try:
        yield RequestLock(submission, Fernet(urlsafe_b64encode(bytes.fromhex(digest("cipher", key)))))
    finally:
        if not (submission.response or submission.location):
            IdempotentRequest.objects.filter(pk=submission.pk).delete()


def expire() -> None:
    now = timezone.now()
    IdempotentRequest.objects.filter(created__lt=now - KEPT_FOR).delete()
    with_secrets = IdempotentRequest.objects.filter(created__lt=now - SECRETS_KEPT_FOR).exclude(redacted_response="")
    with_secrets.update(response=F("redacted_response"), redacted_response="")


def _first_or_answered(user: User, key: str, fingerprint: str) -> IdempotentRequest:
    deadline = time.monotonic() + WAIT_SECONDS
    expire()
    IdempotentRequest.objects.filter(
        key=key, response="", location="", created__lt=timezone.now() - ABANDONED_AFTER
    ).delete()
    while True:
        submission, first = IdempotentRequest.objects.get_or_create(
            key=key, defaults={"user": user, "fingerprint": fingerprint}
        )
        if submission.fingerprint != fingerprint:
            raise key_reused()
        overdue = timezone.now() > submission.created + ANSWER_DUE_AFTER
        if first or submission.response or (submission.location and overdue):
            return submission
        with request_thread_limit(_NO_CLUSTER) as may_wait:
            if not may_wait or time.monotonic() > deadline:
                message = "The same request was sent before, and is still being made. Try again shortly for its answer."
                raise RequestRefused.because(409, "in_progress", message)
            time.sleep(0.1)


def key_reused() -> RequestRefused:
    return RequestRefused.because(409, "key_reused", "This Idempotency-Key was already used for another request.")


def _trim(user: User) -> None:
    """Drop the user's oldest answers beyond the limits."""
    answered = IdempotentRequest.objects.filter(user=user).exclude(response="").order_by("-pk")
    sizes = dict(answered.values_list("pk", Length("response")))
    for newer, (pk, newer_bytes) in enumerate(zip(sizes, accumulate(sizes.values(), initial=0), strict=False)):
        if newer >= MOST_PER_USER or newer_bytes >= MOST_BYTES_PER_USER:
            answered.filter(pk__lte=pk).delete()
            return
