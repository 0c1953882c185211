"""Shares and masks in a finite field, and the sum that they hide."""
