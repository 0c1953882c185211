"""Atomic files, locks, every folder's layout, vectors and models."""
