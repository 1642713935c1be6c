"""A plan in words: the verdict, what limits a layout, and what to try."""
