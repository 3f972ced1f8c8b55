"""The serializers check only types. The rules are in `users`, `grants` and `tokens`."""

from typing import Any

from django.contrib.auth.models import Group, User
from rest_framework import serializers

from koordui.accounts import tokens, users
from koordui.accounts.models import Role
from koordui.web.rest import StrictSerializer

ROLES = [role.name.lower() for role in Role]


class GroupNameField(serializers.SlugRelatedField[Group]):
    default_error_messages = {"does_not_exist": "There is no group named {value}."}

    def to_internal_value(self, data: Any) -> Group:
        return super().to_internal_value(serializers.CharField().run_validation(data))


class UserSerializer(StrictSerializer):
    username = serializers.CharField(read_only=True)
    is_active = serializers.BooleanField(required=False)
    groups = GroupNameField("name", many=True, required=False, queryset=Group.objects.all())
    from_provider = serializers.SerializerMethodField(help_text="The user signs in through OpenID Connect.")
    service_account = serializers.SerializerMethodField(
        help_text="The user cannot sign in, and acts only through tokens."
    )
    last_login = serializers.DateTimeField(read_only=True, allow_null=True)

    def get_from_provider(self, user: User) -> bool:
        return users.from_provider(user)

    def get_service_account(self, user: User) -> bool:
        return tokens.is_service_account(user)


class PasswordSerializer(StrictSerializer):
    password = serializers.CharField(
        required=False,
        trim_whitespace=False,
        help_text="If none is given, one is generated and returned in this response only.",
    )


class NewUserSerializer(UserSerializer, PasswordSerializer):
    username = serializers.CharField(max_length=150)
    service_account: Any = serializers.BooleanField(
        required=False, help_text="Create a user for automation. It is named `serviceaccount:NAME` and has no password."
    )


class GroupSerializer(StrictSerializer):
    id = serializers.IntegerField(read_only=True)
    name = serializers.CharField(max_length=150)
    members: Any = serializers.StringRelatedField(source="user_set", many=True, read_only=True)


def _name_field(help_text: str) -> serializers.CharField:
    return serializers.CharField(required=False, allow_null=True, max_length=253, help_text=help_text)


class GrantSerializer(StrictSerializer):
    id = serializers.IntegerField(read_only=True)
    role = serializers.ChoiceField(ROLES)
    user = _name_field("Give this or `group`.")
    group = _name_field("Give this or `user`.")
    cluster = _name_field("Without it, the role is on everything.")
    quota = _name_field("Without it, the role is on all of the cluster.")
    within = serializers.CharField(
        read_only=True, allow_null=True, help_text="The role applies only while `quota` is in this subtree."
    )
    lapsed = serializers.BooleanField(
        read_only=True,
        help_text="The role no longer applies, because another quota has taken the name or `quota` has left `within`.",
    )

    def to_representation(self, instance: Any) -> dict[str, Any]:
        names = {field: getattr(instance, field) for field in ("user", "group", "cluster", "quota", "within")}
        named = {field: str(value) if value else None for field, value in names.items()}
        return {"id": instance.pk, "role": instance.role_name, **named, "lapsed": instance.lapsed}


class TokenSerializer(StrictSerializer):
    id = serializers.IntegerField(read_only=True)
    user = serializers.CharField(
        required=False,
        max_length=150,
        help_text="The owner, by default you. An admin of everything may name a service account.",
    )
    name = serializers.CharField(max_length=100)
    read_only = serializers.BooleanField(default=False)  # type: ignore[assignment]
    created = serializers.DateTimeField(read_only=True)
    expires = serializers.DateTimeField(
        required=False, help_text="The default is in 90 days, and the limit is one year."
    )
    last_used = serializers.DateTimeField(read_only=True, allow_null=True)


class NewTokenSerializer(TokenSerializer):
    token = serializers.CharField(read_only=True, help_text="The token's text. It is returned in this response only.")
