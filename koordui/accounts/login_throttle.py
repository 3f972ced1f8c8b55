"""Limits on guessing passwords. They are counted in the database, so they hold while Redis is down or emptied."""

import math
from datetime import timedelta

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone
from django.utils.crypto import salted_hmac

from koordui.accounts.models import LoginAttempt

WINDOW = timedelta(minutes=10)
PER_NAME_AND_ADDRESS, PER_NAME, PER_ADDRESS = 5, 20, 100


def _digest(name: str) -> str:
    return salted_hmac("sign-in", name.upper(), algorithm="sha256").hexdigest()


def begin_attempt(name: str, address: str) -> LoginAttempt:
    """Call it before checking a password, and delete the attempt if the password is right.

    Raises ValidationError if too many attempts have failed.
    """
    now = timezone.now()
    LoginAttempt.objects.filter(time__lte=now - WINDOW).delete()
    # The attempt is stored first, so that attempts made at the same moment count against each other.
    attempt = LoginAttempt.objects.create(name=_digest(name), address=address)
    same_name, same_address = Q(name=attempt.name), Q(address=address)
    others = LoginAttempt.objects.exclude(pk=attempt.pk).order_by("-time").values_list("time", flat=True)
    limits = ((same_name & same_address, PER_NAME_AND_ADDRESS), (same_name, PER_NAME), (same_address, PER_ADDRESS))
    if blocking := [time for same, limit in limits for time in others.filter(same)[limit - 1 : limit]]:
        attempt.delete()
        minutes = min(math.ceil((max(blocking) + WINDOW - now).total_seconds() / 60), WINDOW.seconds // 60)
        raise ValidationError(f"Too many failed attempts. Try again in {minutes} min.", "throttled")
    return attempt


def reset(name: str) -> None:
    LoginAttempt.objects.filter(name=_digest(name)).delete()
