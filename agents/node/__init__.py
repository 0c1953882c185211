"""The node: one process's agents, with no I/O of its own."""
