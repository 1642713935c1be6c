"""The local supervisor: starts a deployment's processes, keeps them alive, and stops them."""
