"""Known issues are expected faults, read from TOML files and matched against findings."""
