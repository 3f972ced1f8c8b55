from celery import shared_task

from koordui.web import idempotency


@shared_task
def expire_submissions() -> None:
    """So that a secret is dropped in time even if nobody sends another form."""
    idempotency.expire()
