from django.urls import path

from quotas.api import pods, reads, transfer, writes
from quotas.editor import urls as editor
from quotas.views import detail, pending, tree
from quotas.views import pods as pod_pages

cluster_pages = [
    path("quotas/", tree.tree, name="quota-tree"),
    path("quotas/<str:name>/", detail.figures, name="quota"),
    path("quotas/<str:name>/runtime/", detail.runtime, name="quota-runtime"),
    path("quotas/<str:name>/pods/", pod_pages.of_quota, name="quota-pods"),
    path("quotas/<str:name>/history/", detail.history, name="quota-history"),
    path("pods/", pod_pages.everywhere, name="pods"),
    path("pending/", pending.pending, name="pending"),
    path("pending/check/", pending.check, name="pending-check"),
    path("pending/<int:id>/", pending.group, name="pending-group"),
    *editor.pages,
]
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
