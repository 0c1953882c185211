"""A soak of real processes on a real broker."""
