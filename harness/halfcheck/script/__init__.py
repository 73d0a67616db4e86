"""`halfcheck run`: starts a user's script, has its steps judged, and stops it."""
