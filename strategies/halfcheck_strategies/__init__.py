"""The built-in adapters. They register through the entry points in pyproject.toml, like any other."""
