"""What a user asks for, and the deployment that it resolves to."""
