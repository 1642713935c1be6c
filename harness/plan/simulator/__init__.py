"""A compiled twin of the router and the engines, on a virtual clock."""
