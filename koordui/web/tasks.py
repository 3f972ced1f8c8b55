from datetime import timedelta

from celery import shared_task
from django.db.models import F
from django.utils import timezone

from koordui.web.models import IdempotentRequest

KEPT_FOR = timedelta(hours=24)
SECRETS_KEPT_FOR = timedelta(minutes=5)


@shared_task
def expire_responses() -> None:
    """Delete the stored responses of old requests, and take the secrets out of newer ones."""
    now = timezone.now()
    IdempotentRequest.objects.filter(created__lt=now - KEPT_FOR).delete()
    with_secrets = IdempotentRequest.objects.filter(created__lt=now - SECRETS_KEPT_FOR).exclude(redacted_response="")
    with_secrets.update(response=F("redacted_response"), redacted_response="")
