"""Transports for events, and storage for the vectors that events name."""
