"""The frontend and the routing component."""
