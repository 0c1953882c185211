"""The four agents, as pure state machines."""
