"""vLLM behind the `Engine` protocol. Only its own child process imports it."""
