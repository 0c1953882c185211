"""From a CSV file to columns of values."""
