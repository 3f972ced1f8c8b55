from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("accounts", "0003_identify_quotas")]

    operations = [migrations.RenameModel("Attempt", "LoginAttempt")]
