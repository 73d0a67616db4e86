"""Tries features together: it plans combinations that cover every pair, and shrinks those that fail."""
