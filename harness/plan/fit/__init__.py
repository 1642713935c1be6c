"""Fitting step costs to published and to the user's own measurements."""
