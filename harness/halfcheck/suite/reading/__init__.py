"""Turns the states that the ranks send into evidence for the judge. `reader.StateReader` is the way in."""
