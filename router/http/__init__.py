"""The OpenAI endpoint: Dynamo's frontend, behind a gate that mends what it lets pass."""
