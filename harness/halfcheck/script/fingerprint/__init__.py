"""Builds a run's fingerprint from what its ranks have summarized, and from a few more replays of each step."""
