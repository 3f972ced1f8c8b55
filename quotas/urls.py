from django.urls import path

from koordui.accounts.base_views import cluster_page
from koordui.accounts.models import Role
from quotas.api import evictions as evictions_api
from quotas.api import gpu_account as gpu_api
from quotas.api import views as api
from quotas.api.owed import OwedListView, QuotaOwedView
from quotas.api.what_if import WhatIfView
from quotas.reclaim import api as reclaim_api
from quotas.reclaim import views as reclaim
from quotas.views import editors, gpu_account, pending, quota, tree, what_if
from quotas.views import evictions as eviction_pages
from quotas.views import pods as pod_pages

cluster_pages = [
    path("quotas/", tree.tree, name="quota-tree"),
    path("quotas/<str:name>/", quota.overview, name="quota"),
    path("quotas/<str:name>/runtime/", quota.runtime, name="quota-runtime"),
    path("quotas/<str:name>/pods/", pod_pages.quota_pods, name="quota-pods"),
    path("quotas/<str:name>/history/", quota.history, name="quota-history"),
    path("gpus/teams/", gpu_account.teams, name="gpu-account"),
    path("planning/", what_if.what_if, name="what-if"),
    path("pods/", pod_pages.cluster_pods, name="pods"),
    path("evictions/", eviction_pages.cluster_evictions, name="evictions"),
    path("quotas/<str:name>/evictions/", eviction_pages.quota_evictions, name="quota-evictions"),
    path("pending/", pending.pending, name="pending"),
    path("pending/check/", pending.check, name="pending-check"),
    path("pending/workload/", pending.followed_workload, name="pending-workload"),
    path("pending/<int:id>/", pending.workload, name="pending-group"),
    # No quota can be called "-".
    path("quotas/-/new/", cluster_page()(editors.QuotaCreateView.as_view()), name="quota-new"),
    path("quotas/-/adjust/", cluster_page()(editors.SuggestionView.as_view()), name="quota-adjust"),
    path("quotas/-/import/", cluster_page()(editors.QuotaImportView.as_view()), name="quota-import"),
    path("quotas/-/export/", editors.export, name="quota-export"),
    path("quotas/<str:name>/edit/", cluster_page()(editors.QuotaUpdateView.as_view()), name="quota-edit"),
    path("quotas/<str:name>/delete/", cluster_page()(editors.QuotaDeleteView.as_view()), name="quota-delete"),
    path("quotas/<str:name>/rebalance/", cluster_page()(editors.RebalanceView.as_view()), name="quota-rebalance"),
    path("quotas/<str:name>/reclaim/", cluster_page(Role.VIEWER)(reclaim.ReclaimView.as_view()), name="quota-reclaim"),
]
cluster_api = [
    path("quotas/", api.QuotaListView.as_view(), name="api-quotas"),
    path("quotas/<str:name>/", api.QuotaDetailView.as_view(), name="api-quota"),
    path("quotas/<str:name>/derivation/", api.DerivationView.as_view(), name="api-quota-derivation"),
    path("quotas/<str:name>/owed/", QuotaOwedView.as_view(), name="api-quota-owed"),
    path("owed/", OwedListView.as_view(), name="api-owed"),
    path("quotas/<str:name>/reclaim/", reclaim_api.QuotaReclaimView.as_view(), name="api-quota-reclaim"),
    path("quota-tree/", api.QuotaTreeView.as_view(), name="api-quota-tree"),
    path("quota-defects/", api.DefectListView.as_view(), name="api-quota-defects"),
    path("gpu-account/", gpu_api.GpuAccountListView.as_view(), name="api-gpu-account"),
    path("gpu-account/totals/", gpu_api.GpuTotalsView.as_view(), name="api-gpu-totals"),
    path("pods/", api.PodListView.as_view(), name="api-pods"),
    path("evictions/", evictions_api.EvictionListView.as_view(), name="api-evictions"),
    path("pending/", api.PendingListView.as_view(), name="api-pending"),
    path("pending/<int:id>/", api.PendingDetailView.as_view(), name="api-pending-group"),
    path("admission/", api.AdmissionView.as_view(), name="api-admission"),
    path("what-if/", WhatIfView.as_view(), name="api-what-if"),
    path("import/", api.ImportView.as_view(), name="api-import"),
    path("export/", api.ExportView.as_view(), name="api-export"),
]
