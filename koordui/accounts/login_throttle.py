"""Limits on guessing passwords. They are counted in the database, so they hold while Redis is down or emptied."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone
from django.utils.crypto import salted_hmac

from koordui.accounts.models import LoginAttempt

T = TypeVar("T")
WINDOW = timedelta(minutes=10)
PER_NAME_AND_ADDRESS, PER_NAME, PER_ADDRESS = 5, 20, 100


def _digest(name: str) -> str:
    return salted_hmac("sign-in", name.upper(), algorithm="sha256").hexdigest()


def guarded(name: str, address: str, check: Callable[[], T]) -> T:
    """Answers what `check` does, which is true for the right password. Past a limit, raises ValidationError instead."""
    now = timezone.now()
    LoginAttempt.objects.filter(time__lte=now - WINDOW).delete()
    # Stored first, so that attempts made at the same moment count against each other.
    attempt = LoginAttempt.objects.create(name=_digest(name), address=address)
    named, nearby = Q(name=attempt.name), Q(address=address)
    others = LoginAttempt.objects.exclude(pk=attempt.pk).order_by("-time").values_list("time", flat=True)
    limits = ((named & nearby, PER_NAME_AND_ADDRESS), (named, PER_NAME), (nearby, PER_ADDRESS))
    if blocking := [time for same, limit in limits for time in others.filter(same)[limit - 1 : limit]]:
        attempt.delete()
        minutes = min(math.ceil((max(blocking) + WINDOW - now).total_seconds() / 60), WINDOW.seconds // 60)
        raise ValidationError(f"Too many failed attempts. Try again in {minutes} min.", "throttled")
    if result := check():
        attempt.delete()
    return result


def forgive(name: str) -> None:
    LoginAttempt.objects.filter(name=_digest(name)).delete()
