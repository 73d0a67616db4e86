"""Adapters for PyTorch's own model parallelism: DTensor's tensor parallelism, and pipelining."""
