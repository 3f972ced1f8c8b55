from django.db import migrations, models

# Model, new name, renamed field, new name, constraint, new name, the constraint's other fields.
RENAMES = [
    ("Feed", "WatchStatus", "source", "resource", "one_feed", "one_watch_status", ()),
    ("Mirrored", "MirroredObject", "source", "resource", "one_object", "one_object", ("key",)),
    ("Dirty", "WorkItem", "computation", "reconciler", "one_mark", "one_work_item", ("topic", "key")),
    ("Computed", "ReconcilerStatus", "computation", "reconciler", "one_computed", "one_reconciler_status", ()),
]


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0002_conditions"),
        # It reads the model Mirrored.
        ("accounts", "0003_identify_quotas"),
    ]

    operations = [
        migrations.RemoveIndex("Mirrored", "cluster_mir_cluster_45c346_idx"),
        *(
            operation
            for old_model, model, old_field, field, old_constraint, constraint, others in RENAMES
            for operation in (
                migrations.RemoveConstraint(old_model, old_constraint),
                migrations.RenameModel(old_model, model),
                migrations.RenameField(model, old_field, field),
                migrations.AddConstraint(
                    model, models.UniqueConstraint(fields=("cluster", field, *others), name=constraint)
                ),
            )
        ),
        migrations.AddIndex(
            "MirroredObject", models.Index(fields=["cluster", "resource", "name"], name="objects_by_name")
        ),
        migrations.RenameField("WorkItem", "stamp", "version"),
        migrations.RenameField("Cluster", "pulse", "generation"),
    ]
