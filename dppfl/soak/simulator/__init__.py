"""A federation in virtual time."""
