"""Compares an applied gradient with the true one, and names the cause where they differ."""
