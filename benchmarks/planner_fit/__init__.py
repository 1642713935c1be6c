"""Fitting the planner's GPU constants to published results, and its tables of errors."""
