"""The prefill worker: runs a prompt and leases its KV."""
