from django.urls import URLPattern, path

from koordui.overview import pages

urlpatterns = [
    path("", pages.home, name="home"),
]
cluster_pages = [
    path("", pages.overview, name="overview"),
    path("pulse/", pages.pulse, name="pulse"),
    path("settings/", pages.overview, name="cluster-settings"),
]
cluster_api: list[URLPattern] = []
