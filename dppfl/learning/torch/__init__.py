"""The task for a torch model."""
