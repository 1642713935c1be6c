"""The kernels' source. Only the process that compiles them imports this, and numba with it."""
