"""Recent traffic beside the plan: whether the bounds are met, and why not. Pure."""
