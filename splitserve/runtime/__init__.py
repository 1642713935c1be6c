"""The Dynamo and NIXL adapters, a process's life, and the messages between processes."""
