from django.urls import URLPattern, path

from quotas.api import pods, reads, transfer, writes
from quotas.editor import urls as editor

cluster_pages: list[URLPattern] = [*editor.pages]
cluster_api = [
    path("quotas/", writes.QuotaList.as_view(), name="api-quotas"),
    path("quotas/<str:name>/", writes.QuotaDetail.as_view(), name="api-quota"),
    path("quotas/<str:name>/derivation/", reads.Derivation.as_view(), name="api-quota-derivation"),
    path("quota-tree/", reads.QuotaTree.as_view(), name="api-quota-tree"),
    path("quota-defects/", reads.Defects.as_view(), name="api-quota-defects"),
    path("pods/", pods.PodList.as_view(), name="api-pods"),
    path("pending/", pods.PendingList.as_view(), name="api-pending"),
    path("pending/<int:id>/", pods.PendingDetail.as_view(), name="api-pending-group"),
    path("admission/", pods.Admission.as_view(), name="api-admission"),
    path("import/", transfer.ImportView.as_view(), name="api-import"),
    path("export/", transfer.ExportView.as_view(), name="api-export"),
]
