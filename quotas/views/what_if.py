"""The what-if page. The scenario is in the URL, so that a link to the page can be shared."""

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page


@cluster_page()
def what_if(request: ClusterRequest) -> HttpResponse:
    return render(request, "planning/what_if.html")
