from collections.abc import Callable
from functools import cache
from typing import Any

from django.contrib.auth.models import Group
from django.contrib.auth.views import redirect_to_login
from django.db.models import QuerySet
from django.http import HttpResponse
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.utils import extend_schema
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView
from rest_framework import mixins, viewsets
from rest_framework.decorators import action
from rest_framework.exceptions import NotAuthenticated
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts import filters, grants, serializers, tokens, users
from koordui.accounts.access import Access, access_of
from koordui.accounts.authentication import IsGlobalAdmin, MayGrant
from koordui.accounts.models import Grant, Token
from koordui.accounts.rest_writes import database_write
from koordui.web.rest import StableOrdering, StrictSerializer


@cache
def _rendered_schema(renderer: Callable[[], BaseRenderer]) -> str | bytes:
    """It follows from the code and the settings alone."""
    schema = SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]
    return renderer().render(schema, renderer_context={})


class SchemaView(SpectacularAPIView):
    @extend_schema(exclude=True)
    def get(self, request: Request) -> HttpResponse:
        renderer = request.accepted_renderer
        content_type = renderer.media_type + (f"; charset={renderer.charset}" if renderer.charset else "")
        headers = {"Content-Disposition": f'inline; filename="koordui.{renderer.format}"'}
        renderer_class: Callable[[], BaseRenderer] = type(renderer)
        return HttpResponse(_rendered_schema(renderer_class), content_type, headers=headers)


class ApiReferenceView(SpectacularSwaggerSplitView):
    def handle_exception(self, exc: Exception) -> Any:
        if isinstance(exc, NotAuthenticated):
            return redirect_to_login(self.request.get_full_path())
        return super().handle_exception(exc)


class AccountViewSet(
    mixins.ListModelMixin, mixins.RetrieveModelMixin, mixins.DestroyModelMixin, viewsets.GenericViewSet[Any]
):
    lookup_value_regex = r"\d{1,18}"
    filter_backends = [DjangoFilterBackend, StableOrdering]
    filterset_class: type[filters.AccountFilter]

    @property
    def ordering_fields(self) -> list[str]:
        return self.filterset_class.ordering_fields

    @property
    def ordering(self) -> list[str]:
        return self.filterset_class.default_ordering

    @property
    def access(self) -> Access:
        return access_of(self.request)

    def validated(self, serializer_class: type[StrictSerializer]) -> dict[str, Any]:
        """The fields of the request's body that are not null."""
        body = serializer_class(data=self.request.data)
        body.is_valid(raise_exception=True)
        return {field: value for field, value in body.validated_data.items() if value is not None}

    @database_write(None, {204: None})
    def destroy(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        return super().destroy(request, *args, **kwargs)


def _password_if_generated(body: dict[str, Any], password: str) -> dict[str, str]:
    return {"password": password} if password and "password" not in body else {}


class UserViewSet(AccountViewSet):
    """Users and service accounts. This needs the admin role on everything."""

    queryset = users.all_users()
    serializer_class = serializers.UserSerializer
    lookup_field, lookup_value_regex = "username", "[^/]+"
    permission_classes = [IsGlobalAdmin]
    filterset_class = filters.UserFilter

    @database_write(serializers.NewUserSerializer, {201: serializers.NewUserSerializer})
    def create(self, request: Request) -> Response:
        body = self.validated(serializers.NewUserSerializer)
        user, password = users.create(self.access.actor, **body)
        return Response(self.get_serializer(user).data | _password_if_generated(body, password), 201)

    @database_write(serializers.UserSerializer, {200: serializers.UserSerializer})
    def partial_update(self, request: Request, username: str) -> Response:
        user = self.get_object()
        users.update(self.access.actor, user, **self.validated(serializers.UserSerializer))
        return Response(self.get_serializer(user).data)

    def perform_destroy(self, instance: Any) -> None:
        users.delete(self.access.actor, instance)

    @database_write(serializers.PasswordSerializer, {200: serializers.PasswordSerializer})
    @action(["POST"], detail=True)
    def password(self, request: Request, username: str) -> Response:
        """Reset the user's password, which ends their sessions."""
        user, body = self.get_object(), self.validated(serializers.PasswordSerializer)
        return Response(_password_if_generated(body, users.set_password(self.access.actor, user, **body)))


class GroupViewSet(AccountViewSet):
    """Groups of users. This needs the admin role on everything. To add a member, update the user's `groups`."""

    queryset = Group.objects.prefetch_related("user_set")
    serializer_class = serializers.GroupSerializer
    permission_classes = [IsGlobalAdmin]
    filterset_class = filters.GroupFilter

    @database_write(serializers.GroupSerializer, {201: serializers.GroupSerializer})
    def create(self, request: Request) -> Response:
        group = users.create_group(self.access.actor, **self.validated(serializers.GroupSerializer))
        return Response(self.get_serializer(group).data, 201)

    def perform_destroy(self, instance: Group) -> None:
        users.delete_group(self.access.actor, instance)


class GrantViewSet(AccountViewSet):
    """The roles on whatever you are an admin of. A new role replaces its holder's role on the same target."""

    queryset = Grant.objects.none()
    serializer_class = serializers.GrantSerializer
    permission_classes = [MayGrant]
    filterset_class = filters.GrantFilter

    def get_queryset(self) -> QuerySet[Grant]:
        return grants.revocable(self.access)

    @database_write(serializers.GrantSerializer, {201: serializers.GrantSerializer})
    def create(self, request: Request) -> Response:
        grant = grants.create(self.access, **self.validated(serializers.GrantSerializer))
        return Response(self.get_serializer(grant).data, 201)

    def perform_destroy(self, instance: Grant) -> None:
        grants.revoke(self.access.actor, instance)


class TokenViewSet(AccountViewSet):
    """Your API tokens. An admin of everything gets everyone's."""

    queryset = Token.objects.none()
    serializer_class = serializers.TokenSerializer
    filterset_class = filters.TokenFilter

    def get_queryset(self) -> QuerySet[Token]:
        return tokens.revocable(self.access)

    @database_write(serializers.TokenSerializer, {201: serializers.NewTokenSerializer})
    def create(self, request: Request) -> Response:
        token, text = tokens.create(self.access, **self.validated(serializers.TokenSerializer))
        return Response(self.get_serializer(token).data | {"token": text}, 201)

    def perform_destroy(self, instance: Token) -> None:
        tokens.revoke(self.access.actor, instance)
