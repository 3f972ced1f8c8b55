"""Which borrowed pods to evict, so that the pods that a quota is owed start."""
