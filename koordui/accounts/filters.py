"""The query strings of the account lists, which mean the same on a page as in REST."""

import django_filters as filters

from koordui.web.filters import WordSearchFilter


class AccountFilter(filters.FilterSet):
    ordering_fields: list[str]
    """The fields that ``?ordering=`` may name."""
    default_ordering: list[str]


class UserFilter(AccountFilter):
    ordering_fields, default_ordering = ["username", "last_login"], ["username"]

    search = WordSearchFilter(["username"], help_text="Part of the username.")


class GroupFilter(AccountFilter):
    ordering_fields = default_ordering = ["name"]

    search = WordSearchFilter(["name"], help_text="Part of the name.")


class GrantFilter(AccountFilter):
    ordering_fields, default_ordering = ["id", "role", "quota"], ["id"]

    search = WordSearchFilter(
        ["user__username", "group__name", "cluster__name", "quota"],
        help_text="Part of the name of the user, group, cluster or quota.",
    )
    user = filters.CharFilter("user__username", label="User")
    group = filters.CharFilter("group__name", label="Group")
    cluster = filters.CharFilter("cluster__name", label="Cluster")
    quota = filters.CharFilter(label="Quota")


class TokenFilter(AccountFilter):
    ordering_fields, default_ordering = ["id", "name", "expires", "last_used"], ["-id"]

    search = WordSearchFilter(["name", "user__username"], help_text="Part of the name of the token or of its owner.")
    user = filters.CharFilter("user__username", label="User")
