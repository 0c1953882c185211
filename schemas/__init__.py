"""Typed events, the signed envelope, settings and limits."""
