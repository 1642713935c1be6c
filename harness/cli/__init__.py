"""The `splitserve` command line: one module a command."""
