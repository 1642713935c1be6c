"""The CPU path: numba kernels in fp32, whose results do not depend on batch or chunking."""
