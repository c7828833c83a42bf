"""Workloads and baselines, shared by `deepembed bench` and the suites in benchmarks/."""
