"""What the router, the workers and the harness share. The offered Python API is empty."""
