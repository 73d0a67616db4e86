"""Computes what fp32 gives for a step, and how far half precision could rightly be from that."""
