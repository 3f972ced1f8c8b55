"""The serializers check only types. The rules are in `destinations`."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from koordui.accounts.access import access_of
from koordui.accounts.api import AccountViewSet
from koordui.accounts.authentication import IsGlobalAdmin
from koordui.accounts.filters import AccountFilter
from koordui.accounts.rest_writes import database_write
from koordui.notifications import destinations
from koordui.notifications.models import Destination, Event, Kind
from koordui.web.filters import WordSearchFilter
from koordui.web.rest import StrictSerializer


def _text(max_length: int, help_text: str, **options: Any) -> serializers.CharField:
    return serializers.CharField(
        required=False, allow_blank=True, max_length=max_length, help_text=help_text, **options
    )


class SubscriptionSerializer(StrictSerializer):
    address = _text(254, "The e-mail address. For the mail server, it is the sender's.")
    events = serializers.ListField(child=serializers.ChoiceField(Event.choices), required=False, max_length=100)
    last_attempt = serializers.DateTimeField(read_only=True, allow_null=True)
    error = serializers.CharField(read_only=True, help_text="Why the last attempt failed. It is empty if it did not.")
    failures = serializers.IntegerField(read_only=True, help_text="How many attempts in a row have failed.")
    waiting = serializers.IntegerField(read_only=True, default=0, help_text="How many messages are in its outbox.")
    dropped = serializers.IntegerField(read_only=True, help_text="How many messages koordui has given up.")


class DestinationSerializer(SubscriptionSerializer):
    id = serializers.IntegerField(read_only=True)
    name = serializers.CharField(max_length=100, required=False)
    kind = serializers.ChoiceField(Kind.choices, read_only=True)
    enabled = serializers.BooleanField(required=False)
    url = _text(2000, "Where to send. It is never returned.", write_only=True)
    secret = _text(
        2000, "The signing secret, or the mail server's password. Give it together with `url`.", write_only=True
    )
    domains = serializers.ListField(
        child=serializers.CharField(max_length=253),
        required=False,
        max_length=100,
        help_text="For the mail server, the domains that people's own addresses may have.",
    )
    cluster = _text(253, "If it is null, the destination is told about all clusters.", allow_null=True)
    quota = _text(253, "If it is empty, the destination is told about all of the cluster.", allow_null=True)
    lapsed = serializers.BooleanField(
        read_only=True, help_text="It is told nothing, because another quota has taken the name in `quota`."
    )


class NewDestinationSerializer(DestinationSerializer):
    name = serializers.CharField(max_length=100)
    kind = serializers.ChoiceField(Kind.choices)


def _validated(serializer_class: type[StrictSerializer], request: Request) -> dict[str, Any]:
    """This keeps a null, which widens a scope."""
    body = serializer_class(data=request.data)
    body.is_valid(raise_exception=True)
    return dict(body.validated_data)


class DestinationFilter(AccountFilter):
    ordering_fields = default_ordering = ["name"]

    search = WordSearchFilter(["name"], help_text="Part of the name.")


class DestinationViewSet(AccountViewSet):
    """The shared destinations of notifications, and the mail server. This needs the admin role on everything."""

    queryset = destinations.with_outbox().filter(user=None)
    serializer_class = DestinationSerializer
    permission_classes = [IsGlobalAdmin]
    filterset_class = DestinationFilter

    @database_write(NewDestinationSerializer, {201: DestinationSerializer})
    def create(self, request: Request) -> Response:
        body = _validated(NewDestinationSerializer, request)
        destination = Destination(kind=body.pop("kind"))
        destinations.save(self.access.actor, destination, **body)
        return Response(self.get_serializer(destination).data, 201)

    @database_write(DestinationSerializer, {200: DestinationSerializer})
    def partial_update(self, request: Request, pk: str) -> Response:
        destinations.save(self.access.actor, self.get_object(), **_validated(DestinationSerializer, request))
        return Response(self.get_serializer(self.get_object()).data)

    def perform_destroy(self, instance: Destination) -> None:
        destinations.delete(self.access.actor, instance)

    @database_write(None, {202: DestinationSerializer})
    @action(["POST"], detail=True)
    def test(self, request: Request, pk: str) -> Response:
        """Send a test. Read the destination until `last_attempt` changes, and then look at `error`."""
        destinations.send_test(self.access.actor, self.get_object())
        return Response(self.get_serializer(self.get_object()).data, 202)


def _own(request: Request, status: int = 200) -> Response:
    return Response(SubscriptionSerializer(destinations.own(access_of(request).user)).data, status)


class SubscriptionView(APIView):
    """Which events you get by e-mail, and how the last delivery went."""

    @extend_schema(responses=SubscriptionSerializer)
    def get(self, request: Request) -> Response:
        return _own(request)

    @database_write(SubscriptionSerializer, {200: SubscriptionSerializer})
    def patch(self, request: Request) -> Response:
        access = access_of(request)
        destinations.save(access.actor, destinations.own(access.user), **_validated(SubscriptionSerializer, request))
        return _own(request)


class SubscriptionTestView(APIView):
    @database_write(None, {202: SubscriptionSerializer})
    def post(self, request: Request) -> Response:
        """Send a test to your own address."""
        access = access_of(request)
        destinations.send_test(access.actor, destinations.own(access.user))
        return _own(request, 202)
