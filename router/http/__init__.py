"""The OpenAI endpoint: Dynamo's frontend, behind our gate for validation and errors."""
