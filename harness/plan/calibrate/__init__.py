"""Fitting step costs to the user's own measurements."""
