from typing import Any

from django.http import HttpRequest

from koordui.accounts.access import access_of
from koordui.accounts.models import Role


def navigation(request: HttpRequest) -> dict[str, Any]:
    """The current ``cluster``, the ``clusters`` to switch to, and what the user ``can`` do."""
    if not hasattr(request, "user") or not request.user.is_authenticated:
        return {}
    access = access_of(request)
    clusters = list(access.clusters())
    remembered = (cluster for cluster in clusters if cluster.name == request.COOKIES.get("koordui_cluster"))
    cluster = getattr(request, "cluster", None) or next(remembered, clusters[0] if clusters else None)
    can = {
        "view_cluster": access.has(Role.VIEWER, cluster),
        "edit_cluster": access.has(Role.EDITOR, cluster),
        "admin_cluster": access.has(Role.ADMIN, cluster),
        "admin": access.has(Role.ADMIN),
        "grant": access.may_grant,
    }
    return {"cluster": cluster, "clusters": clusters, "can": can}
