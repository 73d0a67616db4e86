"""The interface that adapters implement, and the registry that finds them."""
