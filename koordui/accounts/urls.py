from allauth.account import views as allauth
from django.conf import settings
from django.urls import include, path
from rest_framework.routers import SimpleRouter

from koordui.accounts import api, oidc, views

_router = SimpleRouter()
_router.register("users", api.UserViewSet, "api-user")
_router.register("groups", api.GroupViewSet, "api-group")
_router.register("grants", api.GrantViewSet, "api-grant")
_router.register("tokens", api.TokenViewSet, "api-token")
_provider = {"provider_id": settings.OIDC_ISSUER or "none"}

urlpatterns = [
    path("sign-in/", allauth.login, name="account_login"),
    path("sign-in/oidc/", oidc.start, _provider, name="openid_connect_login"),
    path("sign-in/oidc/callback/", oidc.finish, _provider, name="openid_connect_callback"),
    path("sign-out/", allauth.logout, name="account_logout"),
    path("account/", views.account, name="account"),
    path("tokens/", views.own_tokens, name="tokens"),
    path("tokens/<int:pk>/revoke/", views.revoke_token, name="token-revoke"),
    path("access/", views.user_list, name="users"),
    path("access/users/<str:name>/", views.user_detail, name="user"),
    path("access/groups/", views.group_list, name="groups"),
    path("access/groups/<int:pk>/delete/", views.delete_group, name="group-delete"),
    path("access/roles/", views.grant_list, name="grants"),
    path("access/roles/<int:pk>/revoke/", views.revoke_grant, name="grant-revoke"),
    path("access/tokens/", views.token_list, name="all-tokens"),
    path("api/v1/", include(_router.urls)),
]
