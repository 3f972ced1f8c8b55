"""Signing in through an OpenID Connect provider."""

import itertools
import logging
import re
from typing import Any

from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.providers.openid_connect import views
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.models import Group, User
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST, require_safe
from redis import RedisError

from koordui.accounts import users
from koordui.accounts.access import client_address
from koordui.audit.actors import Actor

log = logging.getLogger(__name__)


class ProviderAdapter(DefaultSocialAccountAdapter):
    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> None:
        """Identify the user by the provider's subject alone, never by a name, an e-mail address or an open session."""
        sociallogin.state["process"] = "login"
        account = sociallogin.account
        claims = account.extra_data.get("id_token", {}) | account.extra_data.get("userinfo", {})
        provider = Actor("(identity provider)", address=client_address(request))
        with transaction.atomic():
            if not sociallogin.is_existing:
                account.user = sociallogin.user = User.objects.create_user(_unused_username(claims))
                account.save()
                provider.record("user.create", object=account.user.username, after=users.audit_fields(account.user))
            with users.record_changes(provider, sociallogin.user):
                sociallogin.user.groups.set(Group.objects.filter(name__in=_group_names(claims)))

    def on_authentication_error(
        self, request: HttpRequest, provider: Any, error: Any = None, exception: Any = None, extra_context: Any = None
    ) -> None:
        if exception:
            page = _provider_failure(request, exception)
        elif "error" in request.GET and "state" in extra_context:
            page = _failure_page(request, f"The provider refused: {request.GET['error'][:100]}.", 403)
        else:
            page = _failure_page(request, "This sign-in has expired, or began in another browser.", 400)
        raise ImmediateHttpResponse(page)


def _unused_username(claims: dict[str, Any]) -> str:
    wanted = str(claims.get("preferred_username") or claims.get("email") or claims["sub"])
    stem = re.sub(r"[^\w.@+-]+", "-", wanted, flags=re.ASCII).strip(".@+-_")[:140] or "user"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not users.is_taken(name))


def _group_names(claims: dict[str, Any]) -> list[str]:
    claimed = claims.get(settings.OIDC_GROUPS_CLAIM)
    return [name for name in (claimed if isinstance(claimed, list) else [claimed]) if isinstance(name, str)]


def _failure_page(request: HttpRequest, message: str, status: int) -> HttpResponse:
    return render(request, "socialaccount/failure.html", {"message": message}, status=status)


def _provider_failure(request: HttpRequest, error: Exception) -> HttpResponse:
    log.error("Cannot sign in through %s: %s", settings.OIDC_ISSUER, error)
    return _failure_page(request, "koordui could not complete the exchange with the provider. Its log says why.", 502)


def _public_view(view: Any) -> Any:
    def wrapper(request: HttpRequest, provider_id: str) -> Any:
        try:
            return view(request, provider_id)
        # The provider's configuration could not be fetched, or Redis, which guards against replayed tokens, is down.
        except (OSError, RedisError) as error:
            return _provider_failure(request, error)

    return login_not_required(wrapper)


start = require_POST(_public_view(views.login))
finish = require_safe(_public_view(views.callback))
