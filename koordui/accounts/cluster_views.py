"""Pages and endpoints that belong to one cluster."""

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
    """Turn the URL's cluster into ``request.cluster``, for a user with `role` on all of it.

    With no `role`, any grant in the cluster will do, and the view must narrow what it shows with ``request.access``.
    """

    def decorate(view: Page[P]) -> Callable[..., HttpResponseBase]:
        @wraps(view)
        def scoped(request: ClusterRequest, cluster: str, *args: Any, **kwargs: Any) -> HttpResponseBase:
            request.cluster = access_of(request).cluster(cluster)
            if role:
                request.access.require(role, request.cluster)
            return view(request, *args, **kwargs)

        return scoped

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
        # On the request too, as for a page, since that is all that a filter set gets.
        self.cluster = vars(request)["cluster"] = self.access.cluster(self.cluster_name)
        if self.role:
            self.access.require(self.role, self.cluster)
