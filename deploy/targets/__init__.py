"""Files that run a deployment without our supervisor: a shell launcher, Compose or Kubernetes."""
