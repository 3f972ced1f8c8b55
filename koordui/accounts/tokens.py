"""API tokens. Only a digest is stored, so the text can be shown just once."""

import hashlib
import secrets
from datetime import datetime, timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from koordui.accounts.models import Token
from koordui.audit.actors import Actor

LIFETIME = timedelta(days=90)
COMMAND_LINE = Actor("(command line)")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def issue(
    user: User, name: str, *, expires: datetime | None = None, read_only: bool = False, by: Actor = COMMAND_LINE
) -> str:
    text = f"kui_{secrets.token_urlsafe(32)}"
    expires = expires or timezone.now() + LIFETIME
    with transaction.atomic():
        Token.objects.create(user=user, name=name, digest=_digest(text), expires=expires, read_only=read_only)
        by.record(
            "token.create", object=user.username, after={"name": name, "expires": expires, "read_only": read_only}
        )
    return text


def find(text: str) -> Token | None:
    """The live token with this text. Its last use is noted, to the minute."""
    now = timezone.now()
    live = Token.objects.filter(digest=_digest(text), expires__gt=now, user__is_active=True)
    token = live.select_related("user").first()
    if token and (not token.last_used or now - token.last_used > timedelta(minutes=1)):
        Token.objects.filter(pk=token.pk).update(last_used=now)
    return token
