from django.urls import path

from koordui.cluster.models import Cluster
from koordui.overview import api, views

urlpatterns = [
    path("", views.home, name="home"),
    path("api/v1/clusters/", api.ClusterListView.as_view(), name="api-clusters"),
]
cluster_pages = [
    path("", views.overview, name="overview"),
    path("status/", views.status, name="cluster-status"),
    path("search/", views.search, name="search"),
    path("settings/", views.settings, name="cluster-settings"),
    path("upgrade/", views.upgrade, name="cluster-upgrade"),
    *(path(f"settings/{mode}/", views.switch_mode, {"mode": mode}, name=f"cluster-{mode}") for mode in Cluster.Mode),
]
cluster_api = [
    path("", api.ClusterDetailView.as_view(), name="api-cluster"),
    path("findings/", api.FindingListView.as_view(), name="api-findings"),
    path("upgrade/", api.UpgradeView.as_view(), name="api-upgrade"),
]
