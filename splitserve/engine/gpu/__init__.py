"""The embedded engine on a GPU: Triton kernels, and CUDA graphs for decode."""
