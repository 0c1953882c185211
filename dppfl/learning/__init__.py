"""Tasks and data. The only package that imports torch."""
