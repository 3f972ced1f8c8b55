from datetime import timedelta

from django.conf import settings
from django.db import models
from django.utils import timezone

KEPT_FOR = timedelta(hours=24)
SECRETS_KEPT_FOR = timedelta(minutes=5)


class IdempotentRequestQuerySet(models.QuerySet["IdempotentRequest"]):
    def expire(self) -> None:
        """Deletes the old requests, and takes the secrets out of the responses of newer ones."""
        now = timezone.now()
        self.filter(created__lt=now - KEPT_FOR).delete()
        with_secrets = self.filter(created__lt=now - SECRETS_KEPT_FOR).exclude(redacted_response="")
        with_secrets.update(response=models.F("redacted_response"), redacted_response="")


class IdempotentRequest(models.Model):
    """A write that may be sent again, with its response. See `koordui.web.idempotency`."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    key = models.CharField(max_length=64, unique=True)
    """A keyed digest of what identifies the write."""
    fingerprint = models.CharField(max_length=64)
    """A keyed digest of the request, to detect a key that is reused for another one."""
    created = models.DateTimeField(default=timezone.now, db_index=True)
    response = models.TextField(default="")
    """It is encrypted, since it may hold a password or a token. It is empty while the write is in progress."""
    redacted_response = models.TextField(default="")
    """Replaces `response` after a few minutes, if that holds a secret."""
    location = models.TextField(default="")
    """The page that shows the result. It is stored with the write, in case the process dies before it responds."""

    objects = IdempotentRequestQuerySet.as_manager()

    def __str__(self) -> str:
        return f"request {self.pk}"
