"""Kernel times that NVIDIA measured for each engine and GPU, as aiconfigurator-core ships them."""
