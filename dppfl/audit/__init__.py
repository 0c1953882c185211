"""Replay of a run's log, the verdict on it, and its report."""
