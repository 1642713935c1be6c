"""From a deployment to running processes."""
