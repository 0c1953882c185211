"""Files: every folder's layout, vectors and models."""
