"""The commands that make or read a run."""
