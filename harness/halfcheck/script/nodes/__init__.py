"""Runs on several machines: each rank's halfcheck relays its script's messages to rank 0, which judges."""
