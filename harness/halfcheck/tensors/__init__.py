"""Helpers that store, compare and checksum tensors, including those too large to hold in memory."""
