"""The cluster's side of enforced budgets. `quotas.engine.enforcement` makes the decisions."""
