from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("web", "0002_later_answer_and_location"),
    ]

    operations = [
        migrations.RenameModel("Submission", "IdempotentRequest"),
        migrations.RenameField("IdempotentRequest", "answer", "response"),
        migrations.RenameField("IdempotentRequest", "later_answer", "redacted_response"),
    ]
