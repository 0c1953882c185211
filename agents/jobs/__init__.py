"""Work too slow for an agent's step, which a driver runs."""
