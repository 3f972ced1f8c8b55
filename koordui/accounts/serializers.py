"""The REST shapes of users, groups, grants and tokens. The rules are in the modules of those names."""

from typing import Any

from django.contrib.auth.models import Group, User
from rest_framework import serializers

from koordui.accounts import tokens, users
from koordui.accounts.models import Role
from koordui.web.rest import StrictSerializer

ROLES = [role.name.lower() for role in Role]


class GroupName(serializers.SlugRelatedField[Group]):
    default_error_messages = {"does_not_exist": "There is no group named {value}."}

    def to_internal_value(self, data: Any) -> Group:
        return super().to_internal_value(serializers.CharField().run_validation(data))


class UserSerializer(StrictSerializer):
    username = serializers.CharField(read_only=True)
    is_active = serializers.BooleanField(required=False)
    groups = GroupName("name", many=True, required=False, queryset=Group.objects.all())
    from_provider = serializers.SerializerMethodField(help_text="The user signs in through OpenID Connect.")
    service_account = serializers.SerializerMethodField(help_text="It cannot sign in, and has only tokens.")
    last_login = serializers.DateTimeField(read_only=True, allow_null=True)

    def get_from_provider(self, user: User) -> bool:
        return users.from_provider(user)

    def get_service_account(self, user: User) -> bool:
        return tokens.is_service_account(user)


class PasswordSerializer(StrictSerializer):
    password = serializers.CharField(
        required=False, trim_whitespace=False, help_text="If none is given, one is generated and answered this once."
    )


class NewUserSerializer(UserSerializer, PasswordSerializer):
    username = serializers.CharField(max_length=150)
    service_account: Any = serializers.BooleanField(
        required=False, help_text="Make a user for automation, named `serviceaccount:NAME`, that has no password."
    )

    def to_representation(self, instance: User) -> dict[str, Any]:
        # A user's own `password` is its hash.
        return UserSerializer(instance).data


class GroupSerializer(StrictSerializer):
    id = serializers.IntegerField(read_only=True)
    name = serializers.CharField(max_length=150)
    members: Any = serializers.StringRelatedField(source="user_set", many=True, read_only=True)


def _name(help_text: str) -> serializers.CharField:
    return serializers.CharField(required=False, allow_null=True, max_length=253, help_text=help_text)


class GrantSerializer(StrictSerializer):
    id = serializers.IntegerField(read_only=True)
    role = serializers.ChoiceField(ROLES)
    user = _name("Give this or `group`.")
    group = _name("Give this or `user`.")
    cluster = _name("Without it, the role is on everything.")
    quota = _name("Without it, the role is on all of the cluster.")
    within = serializers.CharField(
        read_only=True, allow_null=True, help_text="The role counts only while `quota` is in this subtree."
    )
    lapsed = serializers.BooleanField(
        read_only=True, help_text="The role does not count: another quota has the name, or `quota` has left `within`."
    )

    def to_representation(self, instance: Any) -> dict[str, Any]:
        names = {field: getattr(instance, field) for field in ("user", "group", "cluster", "quota", "within")}
        named = {field: str(value) if value else None for field, value in names.items()}
        return {"id": instance.pk, "role": Role(instance.role).name.lower(), **named, "lapsed": instance.lapsed}


class TokenSerializer(StrictSerializer):
    id = serializers.IntegerField(read_only=True)
    user = serializers.CharField(
        required=False, max_length=150, help_text="The caller, unless an admin of everything names a service account."
    )
    name = serializers.CharField(max_length=100)
    read_only = serializers.BooleanField(default=False)  # type: ignore[assignment]
    created = serializers.DateTimeField(read_only=True)
    expires = serializers.DateTimeField(required=False, help_text="In 90 days by default, and in a year at most.")
    last_used = serializers.DateTimeField(read_only=True, allow_null=True)


class NewTokenSerializer(TokenSerializer):
    token = serializers.CharField(read_only=True, help_text="Answered this once.")
