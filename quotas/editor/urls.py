from django.urls import path

from koordui.accounts.scope import cluster_page
from quotas.views import editors

_page = cluster_page()

# No quota can be called "-".
pages = [
    path("quotas/-/new/", _page(editors.Create.as_view()), name="quota-new"),
    path("quotas/-/adjust/", _page(editors.Adjust.as_view()), name="quota-adjust"),
    path("quotas/-/import/", _page(editors.Import.as_view()), name="quota-import"),
    path("quotas/-/export/", editors.export, name="quota-export"),
    path("quotas/<str:name>/edit/", _page(editors.Edit.as_view()), name="quota-edit"),
    path("quotas/<str:name>/delete/", _page(editors.Delete.as_view()), name="quota-delete"),
    path("quotas/<str:name>/rebalance/", _page(editors.Rebalance.as_view()), name="quota-rebalance"),
]
