"""The APIs that the gate serves as chats: Anthropic's Messages, OpenAI's Responses, and counts.

Dynamo has routes for these too. In 1.6.1 they close a streamed call that `max_tokens` cut, ignore
disabled thinking, refuse custom tools, and count a token for every three bytes. As chats, they
also get every check and rewrite that chats do.
"""
