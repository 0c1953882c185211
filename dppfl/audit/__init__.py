"""Replay of a run's log, and the verdict on it."""
