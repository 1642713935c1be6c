"""Candidate layouts, their engine settings, and the search for the best valid rate."""
