from django.urls import path

from quotas.editor import single, table, transfer

# No quota can be called "-".
pages = [
    path("quotas/-/new/", single.new, name="quota-new"),
    path("quotas/-/adjust/", table.adjust, name="quota-adjust"),
    path("quotas/-/import/", transfer.import_page, name="quota-import"),
    path("quotas/-/export/", transfer.export, name="quota-export"),
    path("quotas/<str:name>/edit/", single.edit, name="quota-edit"),
    path("quotas/<str:name>/delete/", single.delete, name="quota-delete"),
    path("quotas/<str:name>/rebalance/", table.rebalance, name="quota-rebalance"),
]
