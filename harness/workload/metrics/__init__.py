"""A server's traffic, from its Prometheus metrics."""
