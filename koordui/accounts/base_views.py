"""The decorator and the base class for views under ``clusters/<cluster>/``."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from django.http import HttpRequest, HttpResponseBase
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request

from koordui.accounts.access import Access, access_of
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster

P = ParamSpec("P")


class ClusterRequest(HttpRequest):
    access: Access
    cluster: Cluster


Page = Callable[Concatenate[ClusterRequest, P], HttpResponseBase]


def cluster_page(role: Role | None = None) -> Callable[[Page[P]], Callable[..., HttpResponseBase]]:
    """Set ``request.cluster`` from the URL, and require `role` on the whole cluster.

    Without `role`, any grant in the cluster is enough, and the view must filter what it shows by ``request.access``.
    """

    def decorate(view: Page[P]) -> Callable[..., HttpResponseBase]:
        @wraps(view)
        def wrapper(request: ClusterRequest, cluster: str, *args: Any, **kwargs: Any) -> HttpResponseBase:
            request.cluster = access_of(request).cluster(cluster)
            if role:
                request.access.require(role, request.cluster)
            return view(request, *args, **kwargs)

        return wrapper

    return decorate


class ClusterView(GenericAPIView[Any]):
    """`cluster_page` for REST. Handlers do not get the URL's cluster as an argument."""

    role: Role | None = None
    access: Access
    cluster: Cluster

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        self.cluster_name = kwargs.pop("cluster")
        return super().dispatch(request, *args, **kwargs)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        self.access = access_of(request)
        # A FilterSet gets only the request, so the cluster is set there too, as for a page.
        self.cluster = vars(request)["cluster"] = self.access.cluster(self.cluster_name)
        if self.role:
            self.access.require(self.role, self.cluster)
