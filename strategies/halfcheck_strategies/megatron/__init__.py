"""The watcher for Megatron-Core, which has no strategy in the suite."""
