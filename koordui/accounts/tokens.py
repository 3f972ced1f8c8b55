"""API tokens. Only a digest is stored, so the text can be shown just once."""

import hashlib
import secrets
from datetime import datetime, timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role, Token
from koordui.audit.actors import Actor
from koordui.core.problems import Invalid, Problem
from koordui.web.tags import stamp

LIFETIME = timedelta(days=90)
LONGEST = timedelta(days=366)
COMMAND_LINE = Actor("(command line)")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def issue(
    user: User, name: str, *, expires: datetime | None = None, read_only: bool = False, by: Actor = COMMAND_LINE
) -> str:
    text = f"kui_{secrets.token_urlsafe(32)}"
    expires = expires or timezone.now() + LIFETIME
    with transaction.atomic():
        token = Token.objects.create(user=user, name=name, digest=_digest(text), expires=expires, read_only=read_only)
        by.record("token.create", object=user.username, after=_described(token))
    return text


def _described(token: Token) -> dict[str, object]:
    return {"id": token.pk, "name": token.name, "expires": token.expires, "read_only": token.read_only}


def create(access: Access, name: str, expires: datetime | None = None, read_only: bool = False) -> tuple[Token, str]:
    """A token for the caller, and its text. One that is made with a token gets no more than that token has."""
    now = timezone.now()
    latest = min(now + LONGEST, access.token.expires) if access.token else now + LONGEST
    expires = expires or min(now + LIFETIME, latest)
    if not now < expires <= latest:
        limit = "A token lasts at most a year, and no longer than the token that makes it."
        message = f"Choose a time between now and {stamp(latest)}. {limit}"
        raise Invalid([Problem("invalid", "", "expires", message)])
    text = issue(access.user, name, expires=expires, read_only=read_only or access.read_only, by=access.actor)
    return Token.objects.get(digest=_digest(text)), text


def revocable(access: Access) -> QuerySet[Token]:
    tokens = Token.objects.select_related("user").order_by("-id")
    return tokens if access.has(Role.ADMIN) else tokens.filter(user=access.user)


@transaction.atomic
def revoke(by: Actor, token: Token) -> None:
    by.record("token.revoke", object=token.user.username, before=_described(token))
    token.delete()


def find(text: str) -> Token | None:
    """The live token with this text. Its last use is noted, to the minute."""
    now = timezone.now()
    live = Token.objects.filter(digest=_digest(text), expires__gt=now, user__is_active=True)
    token = live.select_related("user").first()
    if token and (not token.last_used or now - token.last_used > timedelta(minutes=1)):
        Token.objects.filter(pk=token.pk).update(last_used=now)
    return token
