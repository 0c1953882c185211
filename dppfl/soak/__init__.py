"""The seeded simulator, its faults and its invariant checkers."""
