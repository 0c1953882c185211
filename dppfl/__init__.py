"""Federated learning with private updates and a log that anyone can recompute."""
