"""Which workers exist, and their load."""
