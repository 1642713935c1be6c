"""The search over layouts: for the most load on given devices, or the least cost of a load."""
