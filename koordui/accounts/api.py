from typing import Any

import django_filters as filters
from django.contrib.auth.models import Group
from django.contrib.auth.views import redirect_to_login
from django.db.models import QuerySet
from drf_spectacular.views import SpectacularSwaggerSplitView
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.exceptions import NotAuthenticated
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts import grants, serializers, tokens, users
from koordui.accounts.access import access_of
from koordui.accounts.models import Grant, Role, Token
from koordui.accounts.rest_writes import database_write
from koordui.web.rest import StrictSerializer


class ApiReferenceView(SpectacularSwaggerSplitView):
    def handle_exception(self, exc: Exception) -> Any:
        if isinstance(exc, NotAuthenticated):
            return redirect_to_login(self.request.get_full_path())
        return super().handle_exception(exc)


class AccountViewSet(
    mixins.ListModelMixin, mixins.RetrieveModelMixin, mixins.DestroyModelMixin, viewsets.GenericViewSet[Any]
):
    lookup_value_regex = r"\d{1,18}"

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        self.access = access_of(request)
        self.authorise()

    def authorise(self) -> None:
        self.access.require(Role.ADMIN)

    def valid(self, shape: type[StrictSerializer]) -> dict[str, Any]:
        body = shape(data=self.request.data)
        body.is_valid(raise_exception=True)
        return {field: value for field, value in body.validated_data.items() if value is not None}

    @database_write(None, {204: None})
    def destroy(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        return super().destroy(request, *args, **kwargs)


def _generated(body: dict[str, Any], password: str) -> dict[str, str]:
    return {"password": password} if password and "password" not in body else {}


class UserViewSet(AccountViewSet):
    """For admins of everything."""

    queryset = users.all_users()
    serializer_class = serializers.UserSerializer
    lookup_field, lookup_value_regex = "username", "[^/]+"
    search_fields, ordering, ordering_fields = ["username"], ["username"], ["username", "last_login"]

    @database_write(serializers.NewUserSerializer, {201: serializers.NewUserSerializer})
    def create(self, request: Request) -> Response:
        body = self.valid(serializers.NewUserSerializer)
        user, password = users.create(self.access.actor, **body)
        return Response(self.get_serializer(user).data | _generated(body, password), 201)

    @database_write(serializers.UserSerializer, {200: serializers.UserSerializer})
    def partial_update(self, request: Request, username: str) -> Response:
        user = self.get_object()
        users.update(self.access.actor, user, **self.valid(serializers.UserSerializer))
        return Response(self.get_serializer(user).data)

    def perform_destroy(self, instance: Any) -> None:
        users.delete(self.access.actor, instance)

    @database_write(serializers.PasswordSerializer, {200: serializers.PasswordSerializer})
    @action(["POST"], detail=True)
    def password(self, request: Request, username: str) -> Response:
        """Reset the user's password, which ends their sessions."""
        user, body = self.get_object(), self.valid(serializers.PasswordSerializer)
        return Response(_generated(body, users.set_password(self.access.actor, user, **body)))


class GroupViewSet(AccountViewSet):
    """For admins of everything. Membership is set on the user."""

    queryset = Group.objects.prefetch_related("user_set")
    serializer_class = serializers.GroupSerializer
    search_fields = ordering = ordering_fields = ["name"]

    @database_write(serializers.GroupSerializer, {201: serializers.GroupSerializer})
    def create(self, request: Request) -> Response:
        group = users.create_group(self.access.actor, **self.valid(serializers.GroupSerializer))
        return Response(self.get_serializer(group).data, 201)

    def perform_destroy(self, instance: Group) -> None:
        users.delete_group(self.access.actor, instance)


class UserFilter(filters.FilterSet):
    user = filters.CharFilter("user__username")


class GrantFilter(UserFilter):
    group = filters.CharFilter("group__name")
    cluster = filters.CharFilter("cluster__name")
    quota = filters.CharFilter()


class GrantViewSet(AccountViewSet):
    """The roles in the places where the caller is an admin. A new one replaces its holder's role in the same place."""

    queryset = Grant.objects.none()
    serializer_class = serializers.GrantSerializer
    filterset_class = GrantFilter
    search_fields = ["user__username", "group__name", "cluster__name", "quota"]
    ordering, ordering_fields = ["id"], ["id", "role", "quota"]

    def authorise(self) -> None:
        grants.require_any(self.access)

    def get_queryset(self) -> QuerySet[Grant]:
        return grants.managed(self.access) if hasattr(self, "access") else self.queryset

    @database_write(serializers.GrantSerializer, {201: serializers.GrantSerializer})
    def create(self, request: Request) -> Response:
        grant = grants.give(self.access, **self.valid(serializers.GrantSerializer))
        return Response(self.get_serializer(grant).data, 201)

    def perform_destroy(self, instance: Grant) -> None:
        grants.revoke(self.access.actor, instance)


class TokenViewSet(AccountViewSet):
    """The caller's tokens or, for an admin of everything, everyone's."""

    queryset = Token.objects.none()
    serializer_class = serializers.TokenSerializer
    filterset_class = UserFilter
    search_fields = ["name", "user__username"]
    ordering, ordering_fields = ["-id"], ["id", "name", "expires", "last_used"]

    def authorise(self) -> None:
        """Everyone has tokens."""

    def get_queryset(self) -> QuerySet[Token]:
        return tokens.revocable(self.access) if hasattr(self, "access") else self.queryset

    @database_write(serializers.TokenSerializer, {201: serializers.NewTokenSerializer})
    def create(self, request: Request) -> Response:
        token, text = tokens.create(self.access, **self.valid(serializers.TokenSerializer))
        return Response(self.get_serializer(token).data | {"token": text}, 201)

    def perform_destroy(self, instance: Token) -> None:
        tokens.revoke(self.access.actor, instance)
