"""One's own account and tokens, and the pages where admins manage everyone's."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.models import Group, User
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from koordui.accounts import forms, grants, tokens, users
from koordui.accounts.access import Access, access_of, grants_of, with_lapsed
from koordui.accounts.forms import reporting
from koordui.accounts.models import Role
from koordui.core.problems import Invalid
from koordui.web.idempotent_forms import with_secret
from koordui.web.tables import ordered, paged


def _admin(request: HttpRequest) -> Access:
    access = access_of(request)
    access.require(Role.ADMIN)
    return access


def _searched(request: HttpRequest, rows: QuerySet[Any], *fields: str) -> QuerySet[Any]:
    text = request.GET.get("search", "").strip()[:253]
    return rows.filter(Q(*((f"{field}__icontains", text) for field in fields), _connector=Q.OR)) if text else rows


def _attempt(request: HttpRequest, done: str, deed: Callable[..., None], *args: Any, **kwargs: Any) -> bool:
    """Do it as the signed-in user, and say on the next page how it went."""
    try:
        deed(access_of(request).actor, *args, **kwargs)
    except Invalid as error:
        messages.error(request, str(error))
        return False
    messages.success(request, done)
    return True


def _render(request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
    """For a page that may show a new token or password."""
    response = render(request, template, context)
    return with_secret(response) if context.get("secret") else response


def _about(user: User) -> dict[str, Any]:
    held = grants_of(user).select_related("cluster", "group")
    return {"roles": with_lapsed(held).order_by("-role", "id"), "from_provider": users.from_provider(user)}


def account(request: HttpRequest) -> HttpResponse:
    access = access_of(request)
    form = forms.OwnPasswordForm(access, request.POST or None)
    if form.is_valid():
        with reporting(form):
            users.set_password(access.actor, access.user, form.cleaned_data["password"])
            update_session_auth_hash(request, access.user)
            messages.success(request, "Your password is changed, and your other sessions have ended.")
            return redirect("account")
    return render(request, "accounts/account.html", {"form": form, **_about(access.user)})


def _tokens(request: HttpRequest, owner: User, data: Any) -> dict[str, Any]:
    """The owner's tokens, with a new one if `data` asks for it."""
    access, form, secret = access_of(request), forms.TokenForm(data), None
    if form.is_valid():
        expires = timezone.now() + timedelta(days=form.cleaned_data.pop("days"))
        _, secret = tokens.create(access, expires=expires, user=owner.username, **form.cleaned_data)
        form = forms.TokenForm()
    page = paged(request, tokens.revocable(access).filter(user=owner))
    return {"token_form": form, "secret": secret, "page": page, "now": timezone.now()}


def own_tokens(request: HttpRequest) -> HttpResponse:
    user = access_of(request).user
    sign_in_days = users.from_provider(user) and settings.OIDC_TOKEN_DAYS
    context = _tokens(request, user, request.POST or None) | {"sign_in_days": sign_in_days}
    return _render(request, "accounts/tokens.html", context)


@require_safe
def all_tokens(request: HttpRequest) -> HttpResponse:
    page = paged(request, _searched(request, tokens.revocable(_admin(request)), "name", "user__username"))
    return render(request, "accounts/all_tokens.html", {"page": page, "now": timezone.now(), "everyone": True})


@require_POST
def revoke_token(request: HttpRequest, number: int) -> HttpResponse:
    token = get_object_or_404(tokens.revocable(access_of(request)), pk=number)
    _attempt(request, f"Token {token} is revoked.", tokens.revoke, token)
    if "everyone" in request.POST:
        return redirect("all-tokens")
    return redirect("user", token.user) if tokens.is_service_account(token.user) else redirect("tokens")


def user_list(request: HttpRequest) -> HttpResponse:
    access, form, made = _admin(request), forms.NewUserForm(request.POST or None), {}
    if form.is_valid():
        with reporting(form):
            user, password = users.create(access.actor, **form.cleaned_data)
            if form.cleaned_data["password"] or tokens.is_service_account(user):
                messages.success(request, f"{user} is created, and has no role yet.")
                return redirect("user", user)
            form, made = forms.NewUserForm(), {"person": user, "secret": password}
    rows = _searched(request, users.all_users(), "username").prefetch_related("grants__cluster")
    page = paged(request, ordered(request, rows, ("username", "last_login"), "username"))
    return _render(request, "accounts/users.html", {"form": form, "page": page, **made})


def user_page(request: HttpRequest, name: str) -> HttpResponse:
    access, secret = _admin(request), None
    user = get_object_or_404(User, username=name)
    do = request.POST.get("do")
    form = forms.MembershipForm(initial={"groups": user.groups.all()})
    match do:
        case "password":
            with reporting(form := forms.MembershipForm({"groups": user.groups.all()})):
                secret = users.set_password(access.actor, user)
                if user == access.user:
                    update_session_auth_hash(request, user)
        case "activate" | "deactivate" as verb:
            _attempt(request, f"{user} is {verb}d.", users.update, user, is_active=verb == "activate")
            return redirect("user", name)
        case "delete":
            gone = _attempt(request, f"{user} is deleted.", users.delete, user)
            return redirect("users") if gone else redirect("user", name)
        case "groups":
            changes = forms.MembershipForm(request.POST).changes()
            _attempt(request, f"The groups of {user} are saved.", users.change_groups, user, *changes)
            return redirect("user", name)
    context = {"person": user, "form": form, "secret": secret, "service_account": False, **_about(user)}
    if tokens.is_service_account(user):
        context |= _tokens(request, user, request.POST if do == "token" else None) | {"service_account": True}
    return _render(request, "accounts/user.html", context)


def group_list(request: HttpRequest) -> HttpResponse:
    access, form = _admin(request), forms.GroupForm(request.POST or None)
    if form.is_valid():
        with reporting(form):
            group = users.create_group(access.actor, **form.cleaned_data)
            messages.success(request, f"Group {group} is created, and has no role yet.")
            return redirect("groups")
    rows = _searched(request, Group.objects.order_by("name"), "name").prefetch_related("grants__cluster", "user_set")
    return render(request, "accounts/groups.html", {"form": form, "page": paged(request, rows)})


@require_POST
def delete_group(request: HttpRequest, number: int) -> HttpResponse:
    _admin(request)
    group = get_object_or_404(Group, pk=number)
    _attempt(request, f"Group {group} is deleted.", users.delete_group, group)
    return redirect("groups")


def grant_list(request: HttpRequest) -> HttpResponse:
    access = access_of(request)
    rows = _searched(request, grants.managed(access), "user__username", "group__name", "cluster__name", "quota")
    form = forms.GrantForm(access, request.POST or None, request.GET.dict())
    if form.is_valid():
        with reporting(form):
            asked = form.cleaned_data
            grants.give(
                access, asked["role"], cluster=asked["cluster"], quota=asked["quota"], **{asked["kind"]: asked["name"]}
            )
            messages.success(request, f"{asked['name']} has the {asked['role']} role there now.")
            return redirect("grants")
    page = paged(request, rows)
    context = {"form": form, "page": page, "holders": []}
    if access.has(Role.ADMIN):
        context["holders"] = User.objects.values_list("username").union(Group.objects.values_list("name"))[:1000]
    return render(request, "accounts/grants.html", context)


@require_POST
def revoke_grant(request: HttpRequest, number: int) -> HttpResponse:
    access = access_of(request)
    grant = get_object_or_404(grants.managed(access), pk=number)
    _attempt(request, f"The role of {grant.user or grant.group} is revoked.", grants.revoke, grant)
    return redirect("grants" if Access(access.user).may_grant else "home")
