from django.conf import settings
from django.db import models
from django.utils import timezone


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

    def __str__(self) -> str:
        return f"request {self.pk}"
