"""The embedded engine: scheduler, paged KV, model, kernels and sampler."""
