"""Differential privacy for torch tasks."""
