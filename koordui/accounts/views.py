"""A user's own account and tokens, and the pages on which admins manage everyone's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.models import Group, User
from django.db.models import Prefetch, QuerySet
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.views.decorators.http import require_POST, require_safe

from koordui.accounts import filters, forms, grants, tokens, users
from koordui.accounts.access import Access, access_of
from koordui.accounts.models import Grant, Role
from koordui.core.problems import Invalid
from koordui.web.idempotent_forms import SecretResponse
from koordui.web.tables import ordered, paged


def _require_admin(request: HttpRequest) -> Access:
    access = access_of(request)
    access.require(Role.ADMIN)
    return access


def _list_context(
    request: HttpRequest, filter_class: type[filters.AccountFilter], rows: QuerySet[Any]
) -> dict[str, Any]:
    filterset = filter_class(request.GET, rows)
    rows = filterset.qs if filterset.is_valid() else rows.none()
    rows = ordered(request, rows, filterset.ordering_fields, *filterset.default_ordering)
    return {"filter_form": filterset.form, "page": paged(request, rows)}


def _prefetch_grants() -> "Prefetch[str]":
    return Prefetch("grants", Grant.objects.with_lapsed().select_related("cluster"))


def _user_context(user: User) -> dict[str, Any]:
    roles = Grant.objects.held_by(user).with_lapsed().select_related("cluster", "group").order_by("-role", "id")
    return {"roles": roles, "from_provider": users.from_provider(user)}


def _token_context(request: HttpRequest, owner: User, data: QueryDict | None) -> dict[str, Any]:
    """The owner's tokens. If `data` is a valid form, it first creates one, whose text is the ``secret``."""
    access, form, secret = access_of(request), forms.TokenForm(data), None
    if form.is_valid():
        secret, form = form.save(access, owner), forms.TokenForm()
    own = tokens.revocable(access).filter(user=owner)
    return {"token_form": form, "secret": secret, **_list_context(request, filters.TokenFilter, own)}


@contextmanager
def _report(request: HttpRequest, success: str) -> Iterator[None]:
    """Show `success` on the next page or, if the block is refused, the reason."""
    try:
        yield
    except Invalid as error:
        messages.error(request, str(error))
    else:
        messages.success(request, success)


def _render_with_secret(request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
    """`render` for a page that may show a new token or password."""
    response_class = SecretResponse if context.get("secret") else HttpResponse
    return response_class(render_to_string(template, context, request))


def account(request: HttpRequest) -> HttpResponse:
    access = access_of(request)
    form = forms.OwnPasswordForm(access, request.POST or None)
    if form.is_valid():
        with forms.errors_on(form):
            users.set_password(access.actor, access.user, form.cleaned_data["password"])
            update_session_auth_hash(request, access.user)
            messages.success(request, "Your password was changed, and your other sessions have ended.")
            return redirect("account")
    return render(request, "accounts/account.html", {"form": form, **_user_context(access.user)})


def own_tokens(request: HttpRequest) -> HttpResponse:
    user = access_of(request).user
    sign_in_days = users.from_provider(user) and settings.OIDC_TOKEN_DAYS
    context = _token_context(request, user, request.POST or None) | {"sign_in_days": sign_in_days}
    return _render_with_secret(request, "accounts/own_tokens.html", context)


@require_safe
def token_list(request: HttpRequest) -> HttpResponse:
    context = _list_context(request, filters.TokenFilter, tokens.revocable(_require_admin(request)))
    return render(request, "accounts/token_list.html", context | {"everyone": True})


@require_POST
def revoke_token(request: HttpRequest, pk: int) -> HttpResponse:
    access = access_of(request)
    token = get_object_or_404(tokens.revocable(access), pk=pk)
    tokens.revoke(access.actor, token)
    messages.success(request, f"Token {token} is revoked.")
    # Return to the list that the button was on.
    if "everyone" in request.POST:
        return redirect("all-tokens")
    return redirect("user", token.user) if tokens.is_service_account(token.user) else redirect("tokens")


def user_list(request: HttpRequest) -> HttpResponse:
    access, form, created = _require_admin(request), forms.NewUserForm(request.POST or None), {}
    if form.is_valid():
        with forms.errors_on(form):
            user, password = users.create(access.actor, **form.cleaned_data)
            if form.cleaned_data["password"] or tokens.is_service_account(user):
                messages.success(request, f"{user} is created, and has no role yet.")
                return redirect("user", user)
            form, created = forms.NewUserForm(), {"person": user, "secret": password}
    context = _list_context(request, filters.UserFilter, users.all_users().prefetch_related(_prefetch_grants()))
    return _render_with_secret(request, "accounts/user_list.html", context | {"form": form, **created})


def user_detail(request: HttpRequest, name: str) -> HttpResponse:
    actor, user = _require_admin(request).actor, get_object_or_404(User, username=name)
    context: dict[str, Any] = {"person": user, "service_account": tokens.is_service_account(user)}
    match action := request.POST.get("do"):
        case "activate" | "deactivate":
            with _report(request, f"{user} is {action}d."):
                users.update(actor, user, is_active=action == "activate")
            return redirect("user", name)
        case "delete":
            with _report(request, f"{user} is deleted."):
                users.delete(actor, user)
                return redirect("users")
            return redirect("user", name)
        case "groups":
            with _report(request, f"The groups of {user} are saved."):
                users.change_groups(actor, user, *forms.MembershipForm(request.POST).changes())
            return redirect("user", name)
        case "password":
            try:
                context["secret"] = users.set_password(actor, user)
                if user == request.user:
                    update_session_auth_hash(request, user)
            except Invalid as error:
                messages.error(request, str(error))
    if context["service_account"]:
        context |= _token_context(request, user, request.POST if action == "token" else None)
    context |= {"form": forms.MembershipForm(initial={"groups": user.groups.all()}), **_user_context(user)}
    return _render_with_secret(request, "accounts/user_detail.html", context)


def group_list(request: HttpRequest) -> HttpResponse:
    access, form = _require_admin(request), forms.GroupForm(request.POST or None)
    if form.is_valid():
        with forms.errors_on(form):
            group = users.create_group(access.actor, **form.cleaned_data)
            messages.success(request, f"Group {group} is created, and has no role yet.")
            return redirect("groups")
    groups = Group.objects.prefetch_related(_prefetch_grants(), "user_set")
    context = _list_context(request, filters.GroupFilter, groups)
    return render(request, "accounts/group_list.html", context | {"form": form})


@require_POST
def delete_group(request: HttpRequest, pk: int) -> HttpResponse:
    access, group = _require_admin(request), get_object_or_404(Group, pk=pk)
    with _report(request, f"Group {group} is deleted."):
        users.delete_group(access.actor, group)
    return redirect("groups")


def grant_list(request: HttpRequest) -> HttpResponse:
    access = access_of(request)
    context = _list_context(request, filters.GrantFilter, grants.revocable(access))
    form = forms.GrantForm(access, request.POST or None, context["filter_form"].cleaned_data)
    if form.is_valid():
        with forms.errors_on(form):
            grant = form.save(access)
            messages.success(request, f"{grant.holder} now has the {grant.role_name} role on {grant.target}.")
            return redirect("grants")
    if access.has(Role.ADMIN):
        context["holders"] = User.objects.values_list("username").union(Group.objects.values_list("name"))[:1000]
    return render(request, "accounts/grant_list.html", context | {"form": form})


@require_POST
def revoke_grant(request: HttpRequest, pk: int) -> HttpResponse:
    access = access_of(request)
    grant = get_object_or_404(grants.revocable(access), pk=pk)
    with _report(request, f"The role of {grant.holder} is revoked."):
        grants.revoke(access.actor, grant)
    # The user may have revoked their own role, so their access is read again.
    return redirect("grants" if Access(access.user).may_grant else "home")
