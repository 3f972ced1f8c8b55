from allauth.account import views as allauth
from django.conf import settings
from django.urls import include, path
from rest_framework.routers import SimpleRouter

from koordui.accounts import api, oidc, views

_router = SimpleRouter()
for _name, _views in {
    "user": api.UserViewSet,
    "group": api.GroupViewSet,
    "grant": api.GrantViewSet,
    "token": api.TokenViewSet,
}.items():
    _router.register(f"{_name}s", _views, f"api-{_name}")
_provider = {"provider_id": settings.OIDC_ISSUER or "none"}

urlpatterns = [
    path("sign-in/", allauth.login, name="account_login"),
    path("sign-in/oidc/", oidc.start, _provider, name="openid_connect_login"),
    path("sign-in/oidc/callback/", oidc.finish, _provider, name="openid_connect_callback"),
    path("sign-out/", allauth.logout, name="account_logout"),
    path("account/", views.account, name="account"),
    path("tokens/", views.own_tokens, name="tokens"),
    path("tokens/<int:number>/revoke/", views.revoke_token, name="token-revoke"),
    path("access/", views.user_list, name="users"),
    path("access/users/<str:name>/", views.user_page, name="user"),
    path("access/groups/", views.group_list, name="groups"),
    path("access/groups/<int:number>/delete/", views.delete_group, name="group-delete"),
    path("access/roles/", views.grant_list, name="grants"),
    path("access/roles/<int:number>/revoke/", views.revoke_grant, name="grant-revoke"),
    path("access/tokens/", views.all_tokens, name="all-tokens"),
    path("api/v1/", include(_router.urls)),
]
