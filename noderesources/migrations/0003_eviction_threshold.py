from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0002_conditions"),
        ("noderesources", "0002_stored_amounts"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="node",
            name="node_figures",
        ),
        migrations.AddField(
            model_name="node",
            name="at_eviction_threshold",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                fields=[
                    "cluster",
                    "name",
                    "state",
                    "agrees",
                    "colocation_agrees",
                    "amplification_agrees",
                    "normalization_agrees",
                    "amplified",
                    "failing",
                    "at_eviction_threshold",
                    "gpu_unhealthy",
                    "gpu_disagreements",
                    "pods",
                    "cpu",
                    "memory",
                    "mid_cpu",
                    "mid_memory",
                    "batch_cpu",
                    "batch_memory",
                    "gpu",
                    "cpu_requested",
                    "memory_requested",
                    "mid_cpu_requested",
                    "mid_memory_requested",
                    "batch_cpu_requested",
                    "batch_memory_requested",
                    "gpu_requested",
                    "cpu_physical",
                    "memory_physical",
                    "gpu_physical",
                    "cpu_used",
                    "memory_used",
                ],
                name="node_figures",
            ),
        ),
    ]
