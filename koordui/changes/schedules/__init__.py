"""Changes that start later, and schedules, which repeat a loan every week."""
