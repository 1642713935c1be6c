"""Readers of workload files. Each yields batches of the columns that it recognises."""
