from django.urls import path

from koordui.accounts.scope import cluster_page
from quotas.editor import views

_page = cluster_page()

# No quota can be called "-".
pages = [
    path("quotas/-/new/", _page(views.Create.as_view()), name="quota-new"),
    path("quotas/-/adjust/", _page(views.Adjust.as_view()), name="quota-adjust"),
    path("quotas/-/import/", _page(views.Import.as_view()), name="quota-import"),
    path("quotas/-/export/", views.export, name="quota-export"),
    path("quotas/<str:name>/edit/", _page(views.Edit.as_view()), name="quota-edit"),
    path("quotas/<str:name>/delete/", _page(views.Delete.as_view()), name="quota-delete"),
    path("quotas/<str:name>/rebalance/", _page(views.Rebalance.as_view()), name="quota-rebalance"),
]
