"""The django-allauth adapter, which throttles sign-ins and records them in the audit history."""

from datetime import timedelta
from typing import Any

from allauth.account.adapter import DefaultAccountAdapter
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from koordui.accounts import login_throttle, users
from koordui.accounts.access import access_of, client_address
from koordui.audit.actors import Actor
from koordui.audit.models import AuditEntry

ANONYMOUS = "(anonymous)"
FAILURES_A_DAY = 10
"""How many failed sign-ins are recorded for each user, and for all unknown names together."""
PROVIDER_SESSION = timedelta(hours=12)
"""koordui learns of changes at the identity provider only at a sign-in, so those users' sessions are short."""


def record_failure(request: HttpRequest, name: str, detail: str) -> None:
    """`name` is an existing user's name, or empty. Never pass what was typed, which may be a password."""
    failure = {"actor": ANONYMOUS, "action": "user.sign_in", "object": name}
    recorded = AuditEntry.objects.filter(**failure, time__gt=timezone.now() - timedelta(days=1)).count()
    if recorded >= FAILURES_A_DAY:
        return
    if recorded == FAILURES_A_DAY - 1:
        detail += f" No more than {FAILURES_A_DAY} such failures are recorded in a day."
    anonymous = Actor(ANONYMOUS, address=client_address(request))
    anonymous.record("user.sign_in", object=name, outcome="failed", detail=detail)


class AccountAdapter(DefaultAccountAdapter):
    error_messages = DefaultAccountAdapter.error_messages | {
        "username_password_mismatch": "The username or the password is wrong."
    }

    def is_open_for_signup(self, request: HttpRequest) -> bool:
        return False

    def add_message(self, *args: Any, **kwargs: Any) -> None:
        """Show no message after a sign-in or a sign-out."""

    def get_client_ip(self, request: HttpRequest) -> str:
        return client_address(request)

    def authenticate(self, request: HttpRequest, **credentials: str) -> Any:
        attempt = login_throttle.begin_attempt(credentials["username"], client_address(request))
        if user := super().authenticate(request, **credentials):
            attempt.delete()
        return user

    def authentication_failed(self, request: HttpRequest, **credentials: str) -> None:
        if user := User.objects.filter(username__iexact=credentials["username"]).first():
            record_failure(request, user.username, "The password was wrong.")
        else:
            record_failure(request, "", "No user has the name that was typed.")

    def respond_user_inactive(self, request: HttpRequest, user: User) -> HttpResponse:
        record_failure(request, user.username, "The account is deactivated.")
        return render(request, "account/inactive.html", {"name": user.username}, status=403)

    def login(self, request: HttpRequest, user: User) -> None:
        super().login(request, user)
        if users.from_provider(user):
            request.session.set_expiry(timezone.now() + PROVIDER_SESSION)
        Actor(user.username, address=client_address(request)).record("user.sign_in", object=user.username)

    def logout(self, request: HttpRequest) -> None:
        actor = access_of(request).actor
        actor.record("user.sign_out", object=actor.name)
        super().logout(request)
