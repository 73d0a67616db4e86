"""Asks a script's ranks what their rounding costs. `halfcheck run` asks a little, and `halfcheck profile` all."""
