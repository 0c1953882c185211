"""The task for a CSV file."""
