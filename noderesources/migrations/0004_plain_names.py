from django.db import migrations, models

SCANNED = """
    cluster name state agrees colocation_agrees amplification_agrees normalization_agrees amplified ratio_fails
    at_eviction_threshold gpu_unhealthy gpu_disagreements pods cpu memory mid_cpu mid_memory batch_cpu batch_memory gpu
    cpu_requested memory_requested mid_cpu_requested mid_memory_requested batch_cpu_requested batch_memory_requested
    gpu_requested cpu_physical memory_physical gpu_physical cpu_used memory_used
"""


class Migration(migrations.Migration):
    dependencies = [("noderesources", "0003_eviction_threshold")]

    operations = [
        migrations.RemoveIndex("Node", "node_figures"),
        migrations.RemoveField("Node", "result"),
        migrations.RenameField("Node", "failing", "ratio_fails"),
        migrations.RenameField("Node", "companions", "control_inputs"),
        migrations.AddIndex("Node", models.Index(fields=SCANNED.split(), name="node_scanned")),
        migrations.RemoveConstraint("Capacity", "one_capacity"),
        migrations.RenameModel("Capacity", "ClusterCapacity"),
        migrations.AddConstraint(
            "ClusterCapacity", models.UniqueConstraint(fields=("cluster",), name="one_cluster_capacity")
        ),
    ]
