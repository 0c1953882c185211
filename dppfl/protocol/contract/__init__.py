"""The ledger's state, and the rules by which decisions change it."""
