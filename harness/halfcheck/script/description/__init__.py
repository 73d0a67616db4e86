"""Says in words what a script was seen to do, what its author chose, and what was not judged."""
