"""Pure decisions that the router, the emulation and the simulator share."""
