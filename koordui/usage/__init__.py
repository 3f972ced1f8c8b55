"""Usage history: samples of each quota and of the cluster's capacity, with their charts and the usage report."""
