"""Following the traffic: one policy, which a preview, `serve` and a Kubernetes pod all drive."""
