"""Runs on the ranks of a case: records what a strategy reports and what its layers did, and sends both on."""
