"""Turns options into cases, and cases into outcomes. Nothing here knows about pytest."""
