"""A model's tensors, and undoing what a call leaves in it."""
