"""The kinds of load. Each can estimate, run and score itself, so nothing asks which it is."""
