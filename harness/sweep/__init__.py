"""Measuring layouts one after another, and surviving interruptions."""
