"""The authentication and permission classes of the REST API."""

from typing import Any

from django.contrib.auth.models import User
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import TokenAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import SAFE_METHODS, IsAuthenticated
from rest_framework.request import Request

from koordui.accounts import tokens
from koordui.accounts.access import access_of
from koordui.accounts.models import Role, Token
from koordui.core.problems import Invalid
from koordui.web.write_options import only_reads, options_of


class BearerAuthentication(TokenAuthentication):
    keyword = "Bearer"

    def authenticate_credentials(self, key: str) -> tuple[User, Token]:
        try:
            token = tokens.authenticate(key)
        except Invalid as invalid:
            raise AuthenticationFailed(str(invalid), invalid.problems[0].code) from invalid
        return token.user, token


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = BearerAuthentication
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class MayUseMethod(IsAuthenticated):
    """Refuses the options that a write does not support. A read-only token may only read and make dry runs."""

    message = "This token is read-only."

    def has_permission(self, request: Request, view: Any) -> bool:
        if not super().has_permission(request, view):
            return False
        if request.method in SAFE_METHODS or request.method not in view.allowed_methods:
            return True
        return options_of(request).get("dry_run") or only_reads(view) or not access_of(request).read_only


class IsGlobalAdmin(MayUseMethod):
    def has_permission(self, request: Request, view: Any) -> bool:
        if allowed := super().has_permission(request, view):
            access_of(request).require(Role.ADMIN)
        return allowed


class MayGrant(MayUseMethod):
    def has_permission(self, request: Request, view: Any) -> bool:
        if allowed := super().has_permission(request, view):
            access_of(request).require_may_grant()
        return allowed
