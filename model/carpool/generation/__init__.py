"""Text generation: from a prompt and its parameters to tokens and text."""
