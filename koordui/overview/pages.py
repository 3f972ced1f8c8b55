from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from koordui.accounts.scope import ClusterRequest, cluster_page, console


def home(request: HttpRequest) -> HttpResponse:
    if cluster := console(request)["cluster"]:
        return redirect("overview", cluster.name)
    return render(request, "overview/no_cluster.html")


@cluster_page()
def overview(request: ClusterRequest) -> HttpResponse:
    return render(request, "overview/overview.html")


@cluster_page()
def pulse(request: ClusterRequest) -> HttpResponse:
    """What an open page polls: how the cluster stands, and whether its figures have moved."""
    return render(request, "overview/pulse.html")
