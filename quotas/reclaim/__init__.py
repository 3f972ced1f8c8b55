"""Reclaiming: a change that evicts borrowed pods, so that the pods that a quota is owed start."""
