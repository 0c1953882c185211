"""Data sets, batches and labels."""
