"""Runs a callable on several ranks, each a new process, and streams back what they send."""
