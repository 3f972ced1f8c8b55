from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("quotas", "0001_initial")]

    operations = [
        migrations.RemoveConstraint("NodeShare", "one_node_share"),
        migrations.RenameModel("NodeShare", "NodeAllocatable"),
        migrations.RenameField("NodeAllocatable", "offer", "allocatable"),
        migrations.AddConstraint(
            "NodeAllocatable", models.UniqueConstraint(fields=("cluster", "name"), name="one_node_allocatable")
        ),
        migrations.RemoveConstraint("PodGroup", "one_pod_group"),
        migrations.RenameModel("PodGroup", "PodRequestSum"),
        migrations.RenameField("PodRequestSum", "label", "quota_label"),
        migrations.RenameIndex("PodRequestSum", "pod_request_sums_by_quota", old_name="quotas_podg_cluster_0a794b_idx"),
        migrations.AddConstraint(
            "PodRequestSum",
            models.UniqueConstraint(fields=("cluster", "namespace", "quota_label"), name="one_pod_request_sum"),
        ),
        migrations.RemoveConstraint("Summary", "one_quota_summary"),
        migrations.RenameModel("Summary", "ClusterTotals"),
        migrations.RenameField("ClusterTotals", "total", "allocatable"),
        migrations.RenameField("ClusterTotals", "computed_total", "reconciled_allocatable"),
        migrations.RenameField("ClusterTotals", "offering", "node_counts"),
        migrations.RenameField("ClusterTotals", "epoch", "sums_version"),
        migrations.RenameField("ClusterTotals", "resources", "limited_resources"),
        migrations.AddConstraint(
            "ClusterTotals", models.UniqueConstraint(fields=("cluster",), name="one_cluster_totals")
        ),
        migrations.RemoveConstraint("Waiting", "one_waiting"),
        migrations.RenameModel("Waiting", "PendingWorkload"),
        migrations.RenameField("PendingWorkload", "label", "quota_label"),
        migrations.RenameField("PendingWorkload", "pods", "pod_count"),
        migrations.RenameField("PendingWorkload", "basis", "limits_digest"),
        migrations.RenameField("PendingWorkload", "verdicts", "pod_sets"),
        migrations.RenameIndex(
            "PendingWorkload", "pending_workloads_by_quota", old_name="quotas_wait_cluster_90782f_idx"
        ),
        migrations.AddConstraint(
            "PendingWorkload",
            models.UniqueConstraint(
                fields=("cluster", "namespace", "quota_label", "name"), name="one_pending_workload"
            ),
        ),
        migrations.RenameField("Quota", "figures", "status"),
        migrations.RenameField("Quota", "rendered", "rest_json"),
    ]
