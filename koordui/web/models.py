from django.conf import settings
from django.db import models
from django.utils import timezone


class IdempotentRequest(models.Model):
    """A write that may be sent again, with the answer that it got. See `koordui.web.idempotency`."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    key = models.CharField(max_length=64, unique=True)
    """A keyed digest of what identifies the write."""
    fingerprint = models.CharField(max_length=64)
    """A keyed digest of what came with the key."""
    created = models.DateTimeField(default=timezone.now, db_index=True)
    response = models.TextField(default="")
    """Encrypted, as it may hold a password or a token. It is empty while the write is being made."""
    redacted_response = models.TextField(default="")
    """If the answer holds a secret, this soon takes its place."""
    location = models.TextField(default="")
    """The page that shows the write. It is stored with the write itself, for a request that dies before its answer."""

    def __str__(self) -> str:
        return f"submission {self.pk}"
