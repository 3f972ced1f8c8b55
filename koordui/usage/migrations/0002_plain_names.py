import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("usage", "0001_initial")]

    operations = [
        migrations.RenameField("Sample", "covered", "sampled_minutes"),
        migrations.RemoveConstraint("Part", "one_part"),
        migrations.RenameModel("Part", "SampleShard"),
        migrations.AlterField(
            "SampleShard",
            "sample",
            models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="shards", to="usage.sample"
            ),
        ),
        migrations.AddConstraint(
            "SampleShard", models.UniqueConstraint(fields=("sample", "shard"), name="one_sample_shard")
        ),
    ]
