"""API tokens. Only a digest is stored, so the text can be shown just once."""

import hashlib
import secrets
from contextlib import suppress
from datetime import datetime, timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db import OperationalError, transaction
from django.db.models import Count, QuerySet
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role, Token
from koordui.audit.actors import Actor
from koordui.core.problems import Invalid, Problem
from koordui.web.templatetags.common_tags import utc_time

DEFAULT_LIFETIME = timedelta(days=90)
MAX_LIFETIME = timedelta(days=366)
COMMAND_LINE = Actor("(command line)")
SERVICE_ACCOUNT = "serviceaccount:"
"""The prefix of a service account's username. It cannot sign in, and no other username contains a colon."""


def is_service_account(user: User) -> bool:
    return user.username.startswith(SERVICE_ACCOUNT)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def issue(
    user: User, name: str, *, expires: datetime | None = None, read_only: bool = False, by: Actor = COMMAND_LINE
) -> str:
    text = f"kui_{secrets.token_urlsafe(32)}"
    expires = expires or timezone.now() + DEFAULT_LIFETIME
    with transaction.atomic():
        token = Token.objects.create(user=user, name=name, digest=_digest(text), expires=expires, read_only=read_only)
        by.record("token.create", object=user.username, after=_audit_fields(token))
    return text


def _audit_fields(token: Token) -> dict[str, object]:
    return {"id": token.pk, "name": token.name, "expires": token.expires, "read_only": token.read_only}


def _owner(access: Access, name: str) -> User:
    if not name and not is_service_account(access.user):
        return access.user
    if not access.has(Role.ADMIN):
        raise PermissionDenied("Only an admin of everything can create tokens for a service account.")
    owner = User.objects.filter(username=name).first() if name else access.user
    if not owner or not is_service_account(owner):
        message = f"There is no service account named {name}. A person must create their own tokens."
        raise Invalid([Problem("invalid", "", "user", message)])
    return owner


def create(
    access: Access, name: str, expires: datetime | None = None, read_only: bool = False, user: str = ""
) -> tuple[Token, str]:
    """Create a token for the caller, or for the service account named `user`. Returns the token and its text.

    If the caller uses a token, the new one expires no later than that one.
    """
    owner = _owner(access, "" if user == access.user.username else user)
    now = timezone.now()
    latest = min(now + MAX_LIFETIME, access.token.expires) if access.token else now + MAX_LIFETIME
    expires = expires or min(now + DEFAULT_LIFETIME, latest)
    if not now < expires <= latest:
        limit = "A token lasts at most a year, and no longer than the token that creates it."
        message = f"Choose a time between now and {utc_time(latest)}. {limit}"
        raise Invalid([Problem("invalid", "", "expires", message)])
    text = issue(owner, name, expires=expires, read_only=read_only or access.read_only, by=access.actor)
    return Token.objects.get(digest=_digest(text)), text


def revocable(access: Access) -> QuerySet[Token]:
    tokens = Token.objects.select_related("user")
    return tokens if access.has(Role.ADMIN) else tokens.filter(user=access.user)


@transaction.atomic
def revoke(by: Actor, token: Token) -> None:
    by.record("token.revoke", object=token.user.username, before=_audit_fields(token))
    token.delete()


def _must_sign_in_again(user: User) -> bool:
    """Only a sign-in tells koordui that the identity provider still knows the user."""
    return not user.last_login or timezone.now() - user.last_login > timedelta(days=settings.OIDC_TOKEN_DAYS)


def authenticate(text: str) -> Token:
    """Return the valid token with this text, and update its `last_used` at most once a minute. Raises Invalid."""
    now = timezone.now()
    live = Token.objects.filter(digest=_digest(text), expires__gt=now, user__is_active=True)
    token = live.select_related("user").annotate(providers=Count("user__socialaccount")).first()
    if not token:
        raise Invalid([Problem("authentication_failed", "", "", "The token is unknown, revoked or expired.")])
    if token.providers and _must_sign_in_again(token.user):
        message = (
            f"The tokens of {token.user} work only for {settings.OIDC_TOKEN_DAYS} days after a sign-in through the "
            "identity provider. Sign in to the console to make this token work again. "
            "For automation, ask an admin for a service account."
        )
        raise Invalid([Problem("sign_in_again", "", "", message)])
    if not token.last_used or now - token.last_used > timedelta(minutes=1):
        # Reads must keep working when the disk is full.
        with suppress(OperationalError):
            Token.objects.filter(pk=token.pk).update(last_used=now)
    return token
