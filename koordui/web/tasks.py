from celery import shared_task

from koordui.web.models import IdempotentRequest


@shared_task
def expire_responses() -> None:
    IdempotentRequest.objects.expire()
