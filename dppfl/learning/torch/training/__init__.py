"""One client's training."""
