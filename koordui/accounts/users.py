"""Managing users and groups, for pages and REST alike. Each function checks its input and records what it did."""

import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from django.contrib.auth.models import Group, User
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import QuerySet

from koordui.accounts import grants, login_throttle, tokens
from koordui.audit.actors import Actor
from koordui.web.errors import RequestRefused

MAX_USERNAME_LENGTH = 150
_USERNAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+-]*")


def all_users() -> QuerySet[User]:
    return User.objects.prefetch_related("groups", "socialaccount_set").order_by("username")


def from_provider(user: User) -> bool:
    return bool(user.socialaccount_set.all())  # type: ignore[attr-defined]


def is_taken(name: str) -> bool:
    return User.objects.filter(username__iexact=name).exists()


def audit_fields(user: User) -> dict[str, object]:
    groups = Group.objects.filter(user=user).order_by("name").values_list("name", flat=True)
    return {"username": user.username, "active": user.is_active, "groups": list(groups)}


@contextmanager
def record_changes(by: Actor, user: User) -> Iterator[None]:
    """Record in the audit history whatever the block changes about the user."""
    before = audit_fields(user)
    yield
    if (after := audit_fields(user)) != before:
        by.record("user.update", object=user.username, before=before, after=after)


def _assign_password(user: User, password: str) -> str:
    if tokens.is_service_account(user):
        message = "A service account cannot sign in, so it has no password. Create a token for it instead."
        raise RequestRefused.because(400, "service_account", message, field="password")
    password = password or secrets.token_urlsafe(15)
    try:
        validate_password(password, user)
    except ValidationError as error:
        raise RequestRefused.because(400, "weak_password", " ".join(error.messages), field="password") from error
    user.set_password(password)
    return password


def create(
    by: Actor,
    username: str,
    password: str = "",
    groups: Iterable[Group] = (),
    is_active: bool = True,
    service_account: bool = False,
) -> tuple[User, str]:
    """Returns the user and the password, which is generated if none is given. A service account has none."""
    name = username.removeprefix(tokens.SERVICE_ACCOUNT)
    username = tokens.SERVICE_ACCOUNT + name if service_account else username
    if not _USERNAME.fullmatch(name):
        message = "A username must begin with a letter or a digit, and may contain only a-z, A-Z, digits and _ . @ + -"
        raise RequestRefused.because(400, "invalid", message, field="username")
    if len(username) > MAX_USERNAME_LENGTH:
        message = (
            f"A username has at most {MAX_USERNAME_LENGTH} characters, including the prefix {tokens.SERVICE_ACCOUNT}"
        )
        raise RequestRefused.because(400, "invalid", message, field="username")
    user = User(username=username, is_active=is_active)
    if tokens.is_service_account(user) and not password:
        user.set_unusable_password()
    else:
        password = _assign_password(user, password)
    with grants.protect_last_admin():
        if is_taken(username):
            message = f"There already is a user named {username}."
            raise RequestRefused.because(409, "duplicate", message, field="username")
        user.save()
        user.groups.set(groups)
        by.record("user.create", object=username, after=audit_fields(user))
    return user, password


def update(by: Actor, user: User, is_active: bool | None = None, groups: Iterable[Group] | None = None) -> None:
    if groups is not None and from_provider(user) and set(groups) != set(user.groups.all()):
        message = f"The identity provider sets the groups of {user} at each sign-in. Change them there."
        raise RequestRefused.because(400, "managed", message, field="groups")
    with grants.protect_last_admin(), record_changes(by, user):
        if is_active is not None:
            user.is_active = is_active
            user.save(update_fields=["is_active"])
        if groups is not None:
            user.groups.set(groups)


@grants.protect_last_admin()
def change_groups(by: Actor, user: User, joined: set[str], left: set[str]) -> None:
    """Add the user to the `joined` groups and remove them from the `left` ones. Other groups are not touched."""
    groups = {group.name: group for group in Group.objects.all()}
    if unknown := joined - groups.keys():
        raise RequestRefused.because(400, "unknown", f"There is no group named {min(unknown)}, so nothing was saved.")
    names = set(user.groups.values_list("name", flat=True)) - left | joined
    update(by, user, groups=[groups[name] for name in names])


def set_password(by: Actor, user: User, password: str = "") -> str:
    """This ends the user's sessions. Returns the password, which is generated if none is given."""
    if from_provider(user):
        message = f"{user} signs in through the identity provider, and has no password."
        raise RequestRefused.because(400, "managed", message)
    password = _assign_password(user, password)
    with transaction.atomic():
        user.save(update_fields=["password"])
        login_throttle.reset(user.username)
        by.record("user.password", object=user.username)
    return password


@grants.protect_last_admin()
def delete(by: Actor, user: User) -> None:
    for token in user.tokens.all():
        tokens.revoke(by, token)
    for grant in user.grants.all():
        grants.remove(by, grant)
    by.record("user.delete", object=user.username, before=audit_fields(user))
    user.delete()


@grants.protect_last_admin()
def create_group(by: Actor, name: str) -> Group:
    group, created = Group.objects.get_or_create(name=name)
    if not created:
        raise RequestRefused.because(409, "duplicate", f"There already is a group named {name}.", field="name")
    by.record("group.create", object=grants.holder_name(group), after={"name": name})
    return group


@grants.protect_last_admin()
def delete_group(by: Actor, group: Group) -> None:
    for grant in group.grants.all():
        grants.remove(by, grant)
    members = sorted(group.user_set.values_list("username", flat=True))
    by.record("group.delete", object=grants.holder_name(group), before={"name": group.name, "members": members})
    group.delete()
