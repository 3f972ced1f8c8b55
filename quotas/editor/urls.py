from django.urls import path

from koordui.accounts.cluster_views import cluster_page
from quotas.views import editors

_page = cluster_page()

# No quota can be called "-".
pages = [
    path("quotas/-/new/", _page(editors.QuotaCreateView.as_view()), name="quota-new"),
    path("quotas/-/adjust/", _page(editors.SuggestionView.as_view()), name="quota-adjust"),
    path("quotas/-/import/", _page(editors.QuotaImportView.as_view()), name="quota-import"),
    path("quotas/-/export/", editors.export, name="quota-export"),
    path("quotas/<str:name>/edit/", _page(editors.QuotaUpdateView.as_view()), name="quota-edit"),
    path("quotas/<str:name>/delete/", _page(editors.QuotaDeleteView.as_view()), name="quota-delete"),
    path("quotas/<str:name>/rebalance/", _page(editors.RebalanceView.as_view()), name="quota-rebalance"),
]
