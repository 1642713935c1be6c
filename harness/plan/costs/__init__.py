"""What a step and a hand-off cost, and what fits in memory, on each kind of device."""
