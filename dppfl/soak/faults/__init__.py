"""What the simulator does to a federation."""
