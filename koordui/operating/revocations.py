"""Keeps a restore from giving back access that was revoked after the backup."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from typing import Any

from django.contrib.auth.models import User
from django.db import DatabaseError, transaction

from koordui.accounts import grants, tokens, users
from koordui.accounts.access import Access
from koordui.accounts.models import Grant, Role, Token
from koordui.audit.models import AuditEntry

_RESTORE = replace(tokens.COMMAND_LINE, reason="A restore does not give back access that may have been revoked.")
_GRANT_KEY = ("user_id", "group_id", "cluster_id", "quota")


@dataclass
class AccessSnapshot:
    """The users, roles and tokens of the database that is being replaced."""

    passwords: dict[int, str]
    active: set[int]
    memberships: set[tuple[int, int]]
    roles: dict[tuple[Any, ...], int]
    digests: set[str]
    history: set[tuple[int, datetime]]
    """The id and time of each entry about an account."""


def snapshot_access() -> AccessSnapshot | None:
    """None if the database is new or damaged. It may be of an earlier release, so only old columns are read."""
    try:
        with transaction.atomic():
            return AccessSnapshot(
                passwords=dict(User.objects.values_list("pk", "password")),
                active=set(User.objects.filter(is_active=True).values_list("pk", flat=True)),
                memberships=set(User.groups.through.objects.values_list("user_id", "group_id")),
                roles={row[1:]: row[0] for row in Grant.objects.values_list("role", *_GRANT_KEY)},
                digests=set(Token.objects.values_list("digest", flat=True)),
                history=_history(),
            )
    except DatabaseError:
        return None


def _history() -> set[tuple[int, datetime]]:
    return set(AuditEntry.objects.filter(cluster="").values_list("pk", "time"))


def is_later_state(replaced: AccessSnapshot) -> bool:
    """Whether the replaced database is a later state of the one just loaded, and not a new, older or foreign one."""
    restored = _history()
    return bool(restored) and restored <= replaced.history


def revoke_all_tokens() -> list[str]:
    """For when koordui cannot tell what was revoked. Returns messages for the operator."""
    revoked = _revoke(list(Token.objects.select_related("user")))
    return [
        "koordui cannot tell what was revoked after the backup, so every API token is revoked "
        f"({revoked} in all). Make new ones. If none was revoked since, you can instead restore again with "
        "--replace --keep-access.",
        "Users, passwords and roles are as in the backup. If you revoked any after the backup, revoke them again.",
    ]


def repeat_revocations(replaced: AccessSnapshot) -> list[str]:
    """Revoke whatever the replaced database no longer allowed. Returns messages for the operator."""
    had_admin, done = _has_admin(), Counter[str]()
    restored = Token.objects.select_related("user")
    done["tokens revoked"] = _revoke([token for token in restored if token.digest not in replaced.digests])
    done["roles revoked or lowered"] = sum(_lower_role(grant, replaced) for grant in Grant.objects.all())
    for user in users.all_users():
        left = [group for group in user.groups.all() if (user.pk, group.pk) not in replaced.memberships]
        inactive = user.is_active and user.pk not in replaced.active
        password = replaced.passwords.get(user.pk, user.password)
        done.update({"users deactivated": inactive, "group memberships ended": len(left)})
        done["newer passwords kept"] += password != user.password
        if left or inactive or password != user.password:
            with users.record_changes(_RESTORE, user):
                user.groups.remove(*left)
                user.is_active, user.password = user.is_active and not inactive, password
                user.save(update_fields=["is_active", "password"])
    if not +done:
        return ["No access was revoked after the backup, so its users, roles and tokens all work."]
    counts = ", ".join(f"{what}: {number}" for what, number in (+done).items())
    notes = [
        f"Access that was revoked after the backup stays revoked ({counts}). "
        "To get it back, restore again with --replace --keep-access."
    ]
    return [*notes, _new_admin()] if had_admin and not _has_admin() else notes


def _revoke(revoked: list[Token]) -> int:
    for token in revoked:
        tokens.revoke(_RESTORE, token)
    return len(revoked)


def _lower_role(grant: Grant, replaced: AccessSnapshot) -> bool:
    role = replaced.roles.get(tuple(getattr(grant, field) for field in _GRANT_KEY))
    if role is None:
        grants.remove(_RESTORE, grant)
    elif role < grant.role:
        before, after = ({"role": Role(value).name.lower(), "quota": grant.quota} for value in (grant.role, role))
        _RESTORE.record("grant.update", object=grants.holder_name(grant.holder), before=before, after=after)
        Grant.objects.filter(pk=grant.pk).update(role=role)
    return role is None or role < grant.role


def _has_admin() -> bool:
    people = (user for user in User.objects.filter(is_active=True) if not tokens.is_service_account(user))
    return any(Access(user).has(Role.ADMIN) for user in people)


def _new_admin() -> str:
    """Every admin of the replaced database may have been created after the backup."""
    name = next(name for number in count(2) if not users.is_taken(name := f"admin-{number}"))
    user, password = users.create(_RESTORE, name)
    Grant.objects.create(user=user, role=Role.ADMIN)
    _RESTORE.record("grant.create", object=name, after={"role": "admin", "cluster": "(all)", "quota": ""})
    return f"No global admin was left, so koordui created one. Sign in as {name}, with the password {password}"
