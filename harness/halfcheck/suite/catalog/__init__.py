"""The built-in scenarios and workloads, and the loading of a workload that a user brings."""
