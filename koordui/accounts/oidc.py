"""Signing in through an OpenID Connect provider."""

import itertools
import logging
import re
from typing import Any
from urllib.parse import quote_plus

from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.providers.oauth2.client import OAuth2Client, OAuth2Error
from allauth.socialaccount.providers.oauth2.views import OAuth2CallbackView
from allauth.socialaccount.providers.openid_connect import views
from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.models import Group, User
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST, require_safe
from redis import RedisError

from koordui.accounts import users
from koordui.accounts.access import client_address
from koordui.accounts.adapter import record_failure
from koordui.accounts.claims import group_names
from koordui.audit.actors import Actor

log = logging.getLogger(__name__)

_GROUPS_WITHHELD = (
    "The identity provider did not send the list of groups, as Microsoft Entra ID does for someone in over 200 groups."
)
_GROUPS_REMEDY = (
    "An admin of the provider must make it send only the groups that are assigned to the application, "
    "or use app roles and set KOORDUI_OIDC_GROUPS_CLAIM to roles."
)


class _Client(OAuth2Client):
    consumer_key: Any
    consumer_secret: Any

    def get_access_token(self, *args: Any, **kwargs: Any) -> Any:
        """Some providers, such as Dex, decode Basic credentials as RFC 6749 2.3.1 says. Others take them as they are.

        A provider checks the client before it uses up the code, so the other form can be tried after a refusal.
        """
        if not self.basic_auth:
            return super().get_access_token(*args, **kwargs)
        plain: list[str] = [self.consumer_key, self.consumer_secret]
        encoded = [quote_plus(part) for part in plain]
        self.consumer_key, self.consumer_secret = (part.encode() for part in plain)
        try:
            return super().get_access_token(*args, **kwargs)
        except OAuth2Error as error:
            if encoded == plain or "invalid_grant" in str(error):
                raise
        self.consumer_key, self.consumer_secret = encoded
        return super().get_access_token(*args, **kwargs)


class _OAuth2Adapter(views.OpenIDConnectOAuth2Adapter):
    client_class = _Client


class ProviderAdapter(DefaultSocialAccountAdapter):
    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> None:
        """Identify the user by the provider's subject alone, never by a name, an e-mail address or an open session."""
        sociallogin.state["process"] = "login"
        account = sociallogin.account
        id_token, userinfo = account.extra_data.get("id_token", {}), account.extra_data.get("userinfo", {})
        groups = group_names([userinfo, id_token], settings.OIDC_GROUPS_CLAIM)
        provider = Actor("(identity provider)", address=client_address(request))
        with transaction.atomic():
            if not sociallogin.is_existing:
                account.user = sociallogin.user = User.objects.create_user(_unused_username(id_token | userinfo))
                account.save()
                provider.record("user.create", object=account.user.username, after=users.audit_fields(account.user))
            if groups is not None:
                with users.record_changes(provider, sociallogin.user):
                    sociallogin.user.groups.set(Group.objects.filter(name__in=groups))
        if groups is None:
            _report_withheld_groups(request, sociallogin.user, provider)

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


def _report_withheld_groups(request: HttpRequest, user: User, provider: Actor) -> None:
    """The stored groups may be out of date, so their user gets no new session, and no more time for their tokens."""
    detail = f"{_GROUPS_WITHHELD} {_GROUPS_REMEDY}"
    log.warning("The groups of %s are unknown. %s", user.username, detail)
    if user.groups.exists():
        record_failure(request, user.username, detail)
        result = "koordui cannot tell whether you are still in your groups, so it has not signed you in."
        raise ImmediateHttpResponse(_failure_page(request, f"{_GROUPS_WITHHELD} {result} {_GROUPS_REMEDY}", 403))
    provider.record("user.update", object=user.username, outcome="failed", detail=detail)
    messages.warning(request, f"{_GROUPS_WITHHELD} You have only the roles that were granted to you. {_GROUPS_REMEDY}")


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


def _callback(request: HttpRequest, provider_id: str) -> Any:
    if not settings.OIDC_ISSUER:
        raise Http404
    return OAuth2CallbackView.adapter_view(_OAuth2Adapter(request, provider_id))(request)


start = require_POST(_public_view(views.login))
finish = require_safe(_public_view(_callback))
