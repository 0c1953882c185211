"""A federation whose parties each have a folder and a process."""
