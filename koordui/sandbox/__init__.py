"""Real local servers and generated clusters, for the demo, the tests and the benchmarks."""
