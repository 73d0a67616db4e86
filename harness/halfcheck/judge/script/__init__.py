"""Judges the steps of a user's script, with the noise model, the comparison and the diagnosis of the suite."""
